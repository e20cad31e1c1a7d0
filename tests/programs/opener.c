// Has no CUDA of its own, and opens library.cu twice.
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    for (int i = 0; i < 2; i++) {
        void *library = dlopen(argv[1], RTLD_NOW);
        printf("%d\n", ((int (*)(int))dlsym(library, "add_to_total"))(10));
        dlclose(library);
    }
}
