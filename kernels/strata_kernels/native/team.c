// Threads spin while work keeps coming, since waking one takes longer than an expert does, and sleep otherwise.
#include "native.h"
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>

enum { SPIN_NS = 20000000 };

struct team {
    // Tasks are numbered on from one run to the next, so a thread that was held up cannot claim one of a past run.
    _Alignas(64) atomic_llong next, end;
    _Alignas(64) atomic_llong done;
    _Alignas(64) int64_t first;
    void (*task)(void *, int);
    void *context;
    atomic_int num_asleep, is_stopping, error;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int num_threads;
    pthread_t threads[];
};

static __thread sigjmp_buf *landing __attribute__((tls_model("initial-exec")));
static struct sigaction earlier_action;

static void on_bus_error(int signal) {
    if (landing) siglongjmp(*landing, 1);
    sigaction(signal, &earlier_action, NULL);  // not ours: the fault repeats, and goes where it would have gone
}

static void catch_bus_errors(void) {
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, &earlier_action);
}

static int run_one(struct team *team) {
    long long index = team->next;
    do {
        if (index >= team->end) return 0;
    } while (!atomic_compare_exchange_weak(&team->next, &index, index + 1));
    sigjmp_buf here;
    if (sigsetjmp(here, 0) == 0) {
        landing = &here;
        team->task(team->context, index - team->first);
    } else {
        team->error = EFAULT;
    }
    landing = NULL;
    team->done++;
    return 1;
}

static void *work(void *argument) {
    struct team *team = argument;
    int64_t busy_at = 0;
    for (unsigned spins = 0; !team->is_stopping; spins++) {
        if (run_one(team)) {
            busy_at = 0;
        } else if (spins % 1024) {
            spin_once();
        } else if (!busy_at) {
            busy_at = now_ns();
        } else if (now_ns() - busy_at < SPIN_NS) {
            sched_yield();
        } else {
            pthread_mutex_lock(&team->mutex);
            team->num_asleep++;
            if (team->next >= team->end && !team->is_stopping) pthread_cond_wait(&team->wake, &team->mutex);
            team->num_asleep--;
            pthread_mutex_unlock(&team->mutex);
            busy_at = 0;
        }
    }
    return NULL;
}

static void wake_all(struct team *team) {
    pthread_mutex_lock(&team->mutex);
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->mutex);
}

struct team *team_start(int num_threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, catch_bus_errors);
    struct team *team = aligned_alloc(64, (sizeof *team + num_threads * sizeof(pthread_t) + 63) / 64 * 64);
    *team = (struct team){.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    while (team->num_threads < num_threads - 1 && !pthread_create(&team->threads[team->num_threads], NULL, work, team))
        pthread_setname_np(team->threads[team->num_threads++], "strata-cpu");
    return team;
}

void team_stop(struct team *team) {
    team->is_stopping = 1;
    wake_all(team);
    for (int i = 0; i < team->num_threads; i++) pthread_join(team->threads[i], NULL);
    free(team);
}

int team_run(struct team *team, int num_tasks, void (*task)(void *, int), void *context) {
    team->task = task, team->context = context, team->first = team->end, team->error = 0;
    team->end += num_tasks;
    if (team->num_asleep) wake_all(team);
    while (run_one(team)) {}
    for (unsigned spins = 1; team->done < team->end; spins++) spins % 4096 ? spin_once() : (void)sched_yield();
    return team->error;
}
