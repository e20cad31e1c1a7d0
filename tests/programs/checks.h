// A program is a set of cases, and runs those that its arguments name.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <string>
#include <vector>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #claim), exit(99)))
#define GIVES(code, call) gives(code, call, __LINE__)
#define OK(call) GIVES(cudaSuccess, call)
#define CASE(name) \
    static void name(); \
    static bool listed_##name = (cases[#name] = name); \
    static void name()

static std::map<std::string, void (*)()> cases;

static void gives(cudaError_t wanted, cudaError_t got, int line) {
    if (got == wanted) return;
    fprintf(stderr, "line %d: %s, not %s\n", line, cudaGetErrorName(got), cudaGetErrorName(wanted));
    exit(99);
}

template <class T> T *zeros(size_t count) {
    T *pointer;
    OK(cudaMalloc(&pointer, count * sizeof(T)));
    OK(cudaMemset(pointer, 0, count * sizeof(T)));
    return pointer;
}

template <class T> T fetch(const T *pointer) {
    T value;
    OK(cudaMemcpy(&value, pointer, sizeof(T), cudaMemcpyDeviceToHost));
    return value;
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) cases.at(argv[i])();
}
