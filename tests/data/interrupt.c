/* Preloaded, this gives a process SIGNAL as soon as it has started its NTH child. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void spare_the_children(void) { unsetenv("LD_PRELOAD"); }

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    static int children;
    __typeof__(posix_spawnp) *spawn = dlsym(RTLD_NEXT, "posix_spawnp");
    int failed = spawn(pid, file, actions, attributes, argv, envp);
    if (++children == atoi(getenv("NTH"))) {
        fputs("interrupted\n", stderr);
        raise(atoi(getenv("SIGNAL")));
    }
    return failed;
}
