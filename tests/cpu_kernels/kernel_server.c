/* Calls the kernels of a 64-bit Arm library for `test_arm.py`, which runs this program in an emulator.
 *
 * A request is a kernel's name, the words of its arguments, and the memory that they point into. The answer is the
 * returned word and that memory. Arm passes integers and doubles in separate registers, so one signature fits all. */

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define TIMES_8(x) x, x, x, x, x, x, x, x
#define FROM(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]

typedef long Kernel(TIMES_8(double), TIMES_8(long), TIMES_8(long), TIMES_8(long), TIMES_8(long));

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    struct {
        char name[32];
        double doubles[8];
        long size, num_pointers;
    } request;
    while (library && fread(&request, sizeof request, 1, stdin)) {
        /* The memory begins with the integer arguments. `pointers` lists its words that hold an offset into it. */
        long *memory = aligned_alloc(64, request.size), *pointers = malloc(8 * request.num_pointers + 8);
        if (!fread(memory, request.size, 1, stdin)) return 1;
        if (fread(pointers, 8, request.num_pointers, stdin) != request.num_pointers) return 1;
        for (long i = 0; i < request.num_pointers; i++) memory[pointers[i]] += (long)memory;
        Kernel *kernel = dlsym(library, request.name);
        memory[0] = kernel(FROM(request.doubles, 0), FROM(memory, 0), FROM(memory, 8), FROM(memory, 16), FROM(memory, 24));
        fwrite(memory, request.size, 1, stdout);
        fflush(stdout);
        free(memory), free(pointers);
    }
    return !library;
}
