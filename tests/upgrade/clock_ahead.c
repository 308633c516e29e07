// Preloaded, this puts a program's wall clock a century ahead.
// libfaketime cannot serve, since it needs /dev/shm, which a monitor's jail lacks.
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int failed = syscall(SYS_clock_gettime, clock, time);
    if (!failed && clock == CLOCK_REALTIME)
        time->tv_sec += 36500L * 24 * 60 * 60;
    return failed;
}
