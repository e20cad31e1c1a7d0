"""Writes the C of the stand-in: a stub for each of the real library's symbols, and what starts Python."""

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from stubgen.cudart.inspection import LINK_SHARED
from stubgen.cudart.toolkit import Prototype, Toolkit

MODULE = "_arax_cudart"

# What nvcc's generated code calls. CUDA declares these only for C++.
_INTERNAL_PROTOTYPES = """
extern void *__cudaRegisterFatBinary(void *wrapper);
extern void __cudaRegisterFatBinaryEnd(void *module);
extern void __cudaUnregisterFatBinary(void *module);
extern void __cudaRegisterFunction(void *module, void *host, char *symbol);
extern void __cudaRegisterVar(void *module, void *host, char *device, char *symbol, int ext, size_t size);
extern void __cudaRegisterManagedVar(void *module, void **host, char *device, char *symbol, int ext,
                                     size_t size);
extern _Bool __cudaInitModule(void *module);
extern cudaError_t __cudaGetKernel(cudaKernel_t *kernel, void *host);
extern cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **args, size_t shared,
                                      cudaStream_t stream);
extern cudaError_t cudaProfilerStart(void);
extern cudaError_t cudaProfilerStop(void);
"""
# Python takes addresses and handles as integers.
_ADDRESS = re.compile(r"(?:const )?void \*|\bcuda(?:Stream|Event|Kernel|Function)_t\b")

_FRAME = r"""
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#define EXPORT(name) __asm__(#name) __attribute__((visibility("default")))

PyMODINIT_FUNC PyInit_$MODULE(void);
static PyGILState_STATE forking;
static void before_fork(void) { forking = PyGILState_Ensure(); PyOS_BeforeFork(); }
static void in_parent(void) { PyOS_AfterFork_Parent(); PyGILState_Release(forking); }
static void in_child(void) { PyOS_AfterFork_Child(); PyGILState_Release(forking); }

static void *start_python(void *unused) {
    PyPreConfig early;
    PyConfig config;
    struct sigaction interrupt;
    if (Py_IsInitialized()) {
        fputs("arax run: this process runs Python already; Python programs use arax_client\n", stderr);
        _exit(1);
    }
    sigaction(SIGINT, NULL, &interrupt);
    PyPreConfig_InitIsolatedConfig(&early);  /* which leaves the locale, signals and stdio alone */
    early.utf8_mode = 1;
    Py_PreInitialize(&early);
    PyConfig_InitIsolatedConfig(&config);
    config.site_import = 0;
    PyConfig_SetBytesString(&config, &config.executable, $EXECUTABLE);
    PyImport_AppendInittab("$MODULE", PyInit_$MODULE);
    PyStatus status = Py_InitializeFromConfig(&config);
    if (PyStatus_Exception(status)) Py_ExitStatusException(status);
    if (PyRun_SimpleString($START)) _exit(1);
    sigaction(SIGINT, &interrupt, NULL);  /* importing `signal` takes it */
    pthread_atfork(before_fork, in_parent, in_child);
    PyEval_SaveThread();
    return NULL;
}

/* Many programs rely on their first mallocs being fresh, and so zero, and a thread gets a heap of its own.
   But a library may be calling from inside dlopen, whose lock that thread would wait for. */
static __thread void *caller;
static void start_once(void) {
    Dl_info info;
    struct link_map *file;
    pthread_t thread;
    int is_main = dladdr1(caller, &info, (void **)&file, RTLD_DL_LINKMAP) && !file->l_name[0];
    if (is_main && !pthread_create(&thread, NULL, start_python, NULL)) pthread_join(thread, NULL);
    else start_python(NULL);
}

static pthread_once_t once = PTHREAD_ONCE_INIT;
#define start() (caller = __builtin_return_address(0), pthread_once(&once, start_once))

/* The <<<...>>> of launches whose arguments are still being worked out. */
static __thread struct launch { dim3 grid, block; size_t shared; void *stream; } launches[16];
static __thread unsigned depth;

unsigned push(dim3, dim3, size_t, void *) EXPORT(__cudaPushCallConfiguration);
unsigned push(dim3 grid, dim3 block, size_t shared, void *stream) {
    launches[depth++ % 16] = (struct launch){grid, block, shared, stream};
    return 0;
}

int pop(dim3 *, dim3 *, size_t *, void **) EXPORT(__cudaPopCallConfiguration);
int pop(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    struct launch top = launches[--depth % 16];
    *grid = top.grid, *block = top.block, *shared = top.shared, *stream = top.stream;
    return 0;
}

static int unsupported(char *name);
"""

DRIVER_GUARD = f"""
#include <stdio.h>
static int refuse(void) {{
    static int said;
    if (!said++)
        fputs("arax run: this program asked for the CUDA driver, which would go around the server, so it "
              "sees no GPU. If it has the CUDA runtime linked in statically, link it again:\\n"
              "    {LINK_SHARED}\\n", stderr);
    return 100;  /* CUDA_ERROR_NO_DEVICE */
}}
""" + "".join(
    f"int cu{name}(void) {{ return refuse(); }}\n"
    for name in ("Init", "DriverGetVersion", "GetProcAddress", "GetProcAddress_v2", "GetExportTable")
)


class Text(NamedTuple):
    declarations: str  # for cffi
    source: str


def write(toolkit: Toolkit, supported: Collection[str]) -> Text:
    types, prototypes = toolkit.declarations(_INTERNAL_PROTOTYPES)
    symbols = [each for each in toolkit.symbols() if not each.endswith("CallConfiguration")]
    declarations = {'extern "Python" int unsupported(char *);': None}
    stubs = []
    for symbol in symbols:
        declared = re.sub(r"_pt[sd][zs]$", "", symbol)
        if declared not in prototypes or call_of(declared) not in supported:
            stubs.append(_stub(symbol, "int", [], f'unsupported("{call_of(declared)}")'))
            continue
        result = _ADDRESS.sub("uintptr_t", prototypes[declared].result)
        passed = _passed(prototypes[declared], symbol != declared, f"{declared}_ptds" in symbols)
        head = f"{result} py_{declared}({', '.join(kind for kind, _ in passed) or 'void'});"
        declarations[f'extern "Python" {head}'] = None
        parameters = [_ADDRESS.sub("uintptr_t", each) for each in prototypes[declared].parameters]
        call = f"py_{declared}({', '.join(value for _, value in passed)})"
        stubs.append(f"static {head}\n{_stub(symbol, result, parameters, call)}")
    codes = [int(code) for code in re.findall(r"\bcuda(?:Success|Error\w+)\s*=\s*(\d+)", types)]
    source = f"#include <cuda_runtime_api.h>\n{_frame(toolkit.error_texts(codes))}{''.join(stubs)}"
    return Text("\n".join([types, "#define CUDART_VERSION ...", *declarations]), source)


def call_of(symbol: str) -> str:
    """CUDA 12's headers rename some calls."""
    return re.sub(r"_v\d$", "", symbol)


def _passed(prototype: Prototype, per_thread: bool, has_implicit_stream: bool) -> list[tuple[str, str]]:
    """The types and values that Python gets. The _ptsz and _ptds forms differ only in what stream 0 means."""
    default = "(uintptr_t)cudaStreamPerThread" if per_thread else "0"
    passed = []
    for index, kind in enumerate(prototype.parameters):
        if kind == "dim3":
            passed += [("unsigned", f"a{index}.{axis}") for axis in "xyz"]
        elif kind == "cudaStream_t":
            passed.append(("uintptr_t", f"a{index} ? a{index} : {default}"))
        else:
            passed.append((_ADDRESS.sub("uintptr_t", kind), f"a{index}"))
    return passed + [("uintptr_t", default)] * has_implicit_stream


def _stub(symbol: str, result: str, parameters: list[str], call: str) -> str:
    listed = ", ".join(f"{each} a{index}" for index, each in enumerate(parameters)) or "void"
    head = f"{result} stub_{symbol}({listed})"
    return f"{head} EXPORT({symbol});\n{head} {{ start(); {'return ' * (result != 'void')}{call}; }}\n"


def python_settings() -> tuple[str, list[str], str | None]:
    """The program's Python is started as this one was, since its environment may be meant for another."""
    installed = sys.path[0 if sys.flags.safe_path else 1 :]  # without the script's or the working folder
    return (
        sys.executable,
        list(dict.fromkeys([str(Path(__file__).parents[2]), *installed])),
        sys.pycache_prefix,
    )


def _frame(error_texts: dict[int, str]) -> str:
    executable, path, pycache_prefix = python_settings()
    start = (
        f"import sys; sys.path[:] = {path!a}; sys.pycache_prefix = {pycache_prefix!a}\n"
        f"import {MODULE}, stubgen.cudart.runtime\n"
        f"stubgen.cudart.runtime.start({MODULE}.ffi, {MODULE}.lib, {error_texts!a})"
    )
    values = {"MODULE": MODULE, "EXECUTABLE": _string(executable), "START": _string(start)}
    return re.sub(r"\$([A-Z]+)", lambda found: values[found[1]], _FRAME)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
