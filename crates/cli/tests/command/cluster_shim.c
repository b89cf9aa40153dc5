// Preloaded into the command to simulate a cluster node. Each function forwards to the real one
// unless its environment variable is set.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

// SHIM_FLOCK=unsupported fails. SHIM_FLOCK=remote succeeds, as on a node that sees no other's locks.
int flock(int descriptor, int operation) {
    const char *mode = getenv("SHIM_FLOCK");
    if (!mode) return REAL(flock)(descriptor, operation);
    if (strcmp(mode, "remote") == 0) return 0;
    errno = ENOSYS;
    return -1;
}

int gethostname(char *name, size_t capacity) {
    const char *host_name = getenv("SHIM_HOST_NAME");
    if (!host_name) return REAL(gethostname)(name, capacity);
    snprintf(name, capacity, "%s", host_name);
    return 0;
}

// The directory SHIM_PROC replaces `cgroup` and `mountinfo` of /proc/PID.
int open64(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    int has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    const char *directory = getenv("SHIM_PROC");
    char redirected[4096];
    if (directory && strncmp(path, "/proc/", 6) == 0) {
        const char *name = strrchr(path, '/');
        if (strcmp(name, "/cgroup") == 0 || strcmp(name, "/mountinfo") == 0) {
            snprintf(redirected, sizeof redirected, "%s%s", directory, name);
            path = redirected;
        }
    }
    return REAL(open64)(path, flags, mode);
}

// SHIM_MPI_THREAD_SINGLE grants MPI_THREAD_SINGLE, which is 0 in Open MPI and in MPICH.
int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    int status = REAL(MPI_Init_thread)(argc, argv, required, provided);
    if (getenv("SHIM_MPI_THREAD_SINGLE")) *provided = 0;
    return status;
}
