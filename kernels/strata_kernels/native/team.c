// Threads spin while work keeps coming, since waking one takes longer than an expert does, and sleep otherwise.
#include "native.h"
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>

enum { SPIN_NS = 20000000 };
// A claim cannot be taken back. With this share of what is left, an efficiency core or a hyper-thread ends it in time.
enum { CLAIM_DIVISOR = 8 };

// Each thread starts with a stretch of the items, so that it reads on through memory and its claims meet no others.
// It takes from the front; threads that have run out take from the back, also when it is held up or asleep.
struct member {
    _Alignas(64) atomic_ullong stretch;  // the first item left, and above it the end
    _Alignas(64) struct team *team;
    pthread_t thread;
};

struct team {
    _Alignas(64) atomic_int num_undone;
    _Alignas(64) atomic_uint num_runs;
    // A thread that was held up may claim from a later run than it saw start, so it reads these after its claim.
    task_fn task;
    void *context;
    int num_items;
    atomic_int least, most, is_stopping, num_barred;
    _Alignas(64) atomic_int num_asleep, error;
    pthread_mutex_t mutex;
    pthread_cond_t wake, allowed;
    int num_threads;
    struct member members[];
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

int team_home(const struct team *team, int thread, int num_items) {
    return (int64_t)num_items * thread / team->num_threads;
}

static int claim_from(struct team *team, int owner, struct claim *claim) {
    atomic_ullong *stretch = &team->members[owner].stretch;
    int is_own = owner == claim->thread, first, end, count;
    unsigned long long seen = *stretch, rest;
    do {
        first = (uint32_t)seen, end = seen >> 32;
        if (first == end) return 0;
        int least = team->least, most = team->most;
        count = (end - first) / CLAIM_DIVISOR;
        count = count < least ? least : count > most ? most : count;
        if (count > end - first) count = end - first;
        rest = is_own ? seen + count : seen - ((uint64_t)count << 32);
    } while (!atomic_compare_exchange_weak(stretch, &seen, rest));
    claim->first = is_own ? first : end - count, claim->end = claim->first + count, claim->limit = end;
    claim->is_cold = !is_own || first == team_home(team, owner, team->num_items);
    return 1;
}

static void run_claim(struct team *team, const struct claim *claim) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0) == 0) {
        landing = &here;
        team->task(team->context, claim);
    } else {
        team->error = EFAULT;
    }
    landing = NULL;
}

static void take_part(struct team *team, int thread) {
    struct claim claim = {.thread = thread};
    for (int i = 0, owner = thread; i < team->num_threads; i++, owner = owner + 1 < team->num_threads ? owner + 1 : 0) {
        int num_done = 0;
        for (; claim_from(team, owner, &claim); num_done += claim.end - claim.first) run_claim(team, &claim);
        if (num_done && (team->num_undone -= num_done) == 0) return;
        if (i == 0)  // the other stretches are in other cores' caches: wait for them all at once
            for (int other = 0; other < team->num_threads; other++) __builtin_prefetch(&team->members[other].stretch);
    }
}

static int is_barred(const struct member *member) {
    int num_barred = member->team->num_barred;
    return num_barred && member - member->team->members >= member->team->num_threads - num_barred;
}

static void *work(void *argument) {
    struct member *member = argument;
    struct team *team = member->team;
    int64_t busy_at = 0;
    for (unsigned spins = 0, num_seen = 0; !team->is_stopping; spins++) {
        if (is_barred(member)) {
            pthread_mutex_lock(&team->mutex);
            while (is_barred(member)) pthread_cond_wait(&team->allowed, &team->mutex);
            pthread_mutex_unlock(&team->mutex);
            busy_at = 0;
        } else if (team->num_runs != num_seen) {
            num_seen = team->num_runs;
            take_part(team, member - team->members);
            busy_at = 0, spins = 0;
        } else if (spins % 1024) {
            spin_once();
        } else if (!busy_at) {
            busy_at = now_ns();
        } else if (now_ns() - busy_at < SPIN_NS) {
            sched_yield();
        } else {
            pthread_mutex_lock(&team->mutex);
            team->num_asleep++;
            if (team->num_runs == num_seen && !team->is_stopping) pthread_cond_wait(&team->wake, &team->mutex);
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
    struct team *team = aligned_alloc(64, sizeof *team + (num_threads > 1 ? num_threads : 1) * sizeof(struct member));
    *team = (struct team){.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .num_threads = 1};
    pthread_cond_init(&team->allowed, NULL);
    team->members[0] = (struct member){.team = team};
    for (; team->num_threads < num_threads; team->num_threads++) {
        struct member *member = &team->members[team->num_threads];
        *member = (struct member){.team = team};
        if (pthread_create(&member->thread, NULL, work, member)) break;
        pthread_setname_np(member->thread, "strata-cpu");
    }
    return team;
}

void team_allow(struct team *team, int num_threads) {
    int num_barred = num_threads < team->num_threads ? team->num_threads - num_threads : 0;
    pthread_mutex_lock(&team->mutex);
    if (atomic_exchange(&team->num_barred, num_barred) > num_barred) pthread_cond_broadcast(&team->allowed);
    pthread_mutex_unlock(&team->mutex);
}

void team_stop(struct team *team) {
    team->is_stopping = 1;
    team_allow(team, team->num_threads);
    wake_all(team);
    for (int i = 1; i < team->num_threads; i++) pthread_join(team->members[i].thread, NULL);
    free(team);
}

int team_run(struct team *team, int num_items, int least, int most, task_fn task, void *context) {
    // Plain stores, so that their cache misses overlap.
#define PUBLISH(field, value) atomic_store_explicit(&team->field, value, memory_order_release)
    team->task = task, team->context = context, team->num_items = num_items;
    PUBLISH(least, least), PUBLISH(most, most), PUBLISH(num_undone, num_items);
    if (team->error) team->error = 0;
    for (int i = 0; i < team->num_threads; i++)
        PUBLISH(members[i].stretch, team_home(team, i, num_items) | (uint64_t)team_home(team, i + 1, num_items) << 32);
#undef PUBLISH
    team->num_runs++;
    if (team->num_asleep) wake_all(team);
    take_part(team, 0);
    for (unsigned spins = 1; team->num_undone; spins++) spins % 4096 ? spin_once() : (void)sched_yield();
    return team->error;
}
