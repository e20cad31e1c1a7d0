// Shows what reaches a program. It has a case's worth of CUDA, so that the runtime starts.
#include <cuda_runtime.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>

__global__ void store(int *out, int value) { *out = value; }

static int through_device(int value) {
    int *data, result = -1;
    cudaMalloc(&data, 4);
    store<<<1, 1>>>(data, value);
    cudaError_t error = cudaMemcpy(&result, data, 4, cudaMemcpyDeviceToHost);
    if (error) printf("%s\n", cudaGetErrorName(error));
    return result;
}

int main(int argc, char **argv, char **environment) {
    std::string mode = argc > 1 ? argv[1] : "";
    if (mode == "heap") {
        long used = 0;
        for (int i = 0; i < 100; i++)
            for (volatile char *fresh = (char *)malloc(16384), *end = fresh + 16384; fresh < end;) used += !!*fresh++;
        printf("%ld ", used);
    }
    if (mode == "fork") {
        int status;
        pid_t child = fork();
        if (!child) return through_device(7);
        waitpid(child, &status, 0);
        printf("%d ", WEXITSTATUS(status));
    }
    printf("%d\n", through_device(42));
    fflush(stdout);
    if (mode == "echo") {
        for (int i = 2; i < argc; i++) printf("[%s]", argv[i]);
        for (int c; (c = getchar()) != EOF;) fputc(c, stderr);
        return 3;
    }
    if (mode == "exit") {
        signal(SIGALRM, [](int) { exit(5); });
        cudaLaunchHostFunc(0, [](void *) { usleep(100000), kill(getpid(), SIGALRM), pause(); }, nullptr);
        cudaDeviceSynchronize();
    }
    if (mode == "wait") return getchar() == EOF ? 0 : through_device(0);
    if (mode == "state") {
        for (int number = 1; number < 32; number++) {
            struct sigaction action;
            if (!sigaction(number, nullptr, &action) && action.sa_handler != SIG_DFL) printf("signal %d\n", number);
        }
        printf("locale %s\n", setlocale(LC_CTYPE, nullptr));
        for (char **each = environ; *each; each++) printf("%s\n", *each);
    }
}
