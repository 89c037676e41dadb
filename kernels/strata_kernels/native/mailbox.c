// The thread that answers what the GPU posts in mapped memory. mailbox.py has the GPU's side and the protocol.
#include "native.h"
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { POSTED = 0, LAYER = 1, NUM_TOKENS = 2, TOP_K = 3, HAS_CPU_WORK = 4, NUM_EXPECTED = 5 };
enum { ROWS_POSTED = 6, NUM_ROWS = 7, LOCATED = 8, ROWS_READ = 9, COMPUTED = 16, ERROR = 24, ROWS_ERROR = 25 };
enum { GAVE_UP_ON = 32, MOST_EXPECTED = 128 };
enum { SPIN_NS = 200000000, LONGEST_DOZE_NS = 100000000, DOZE_DIVISOR = 256, TEAM_AWAKE_NS = 100000000 };

struct mailbox {
    atomic_llong *flags;
    const int32_t *lanes, *expected;
    struct cpu_batch batch;
    const int64_t *addresses;  // [layers][2][3][experts]
    int64_t num_experts;
    struct ram *ram;  // or null, when every expert is in RAM
    struct cpu *cpu;
    const struct row_table *rows;  // or null
};

struct clerk {
    struct mailbox *box;
    atomic_llong active_at;
    int64_t computed_at;
    atomic_int is_stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pthread_t thread;
};

// A GPU that has given up waiting overwrites the request with its next. So what steers the work is copied first.
static void answer(struct mailbox *box, int64_t ticket) {
    atomic_llong *flags = box->flags;
    struct cpu_batch batch = box->batch;
    int layer = batch.layer = flags[LAYER], has_cpu_work = flags[HAS_CPU_WORK], error = 0;
    batch.num_tokens = flags[NUM_TOKENS], batch.top_k = flags[TOP_K];
    int num_pairs = has_cpu_work ? batch.num_tokens * batch.top_k : 0, num_missed = 0;
    int num_expected = box->ram ? flags[NUM_EXPECTED] : 0;
    int32_t ids[num_pairs + 1], missed[box->num_experts], expected[MOST_EXPECTED];
    batch.ids = memcpy(ids, batch.ids, num_pairs * sizeof *ids);
    memcpy(expected, box->expected, num_expected * sizeof *expected);
    for (int expert = 0; box->ram && expert < box->num_experts; expert++)
        if (box->lanes[expert]) missed[num_missed++] = expert;
    atomic_thread_fence(memory_order_acquire);

    if (!flags[GAVE_UP_ON]) {
        if (box->ram) {
            if ((error = strata_ram_locate(box->ram, layer, missed, num_missed, 1))) flags[ERROR] = error;
            strata_ram_expect(box->ram, layer + 1, expected, num_expected);
            flags[LOCATED] = ticket;
        }
        const int64_t *addresses = box->addresses + layer * 6 * box->num_experts;
        if (has_cpu_work && !error && (error = strata_cpu_run(box->cpu, &batch, addresses))) flags[ERROR] = error;
    }
    flags[COMPUTED] = ticket;
}

// The team helps only while experts keep it awake anyway.
static void answer_rows(struct clerk *clerk, int64_t ticket) {
    struct mailbox *box = clerk->box;
    struct team *team = now_ns() - clerk->computed_at < TEAM_AWAKE_NS ? cpu_team(box->cpu) : NULL;
    int error = box->flags[GAVE_UP_ON] ? 0 : read_table_rows(box->rows, box->flags[NUM_ROWS], team);
    if (error) box->flags[ROWS_ERROR] = error;
    box->flags[ROWS_READ] = ticket;
}

// Briefly at first: a step may be queued behind a long prompt.
static void doze(struct clerk *clerk) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    int64_t ns = (now_ns() - clerk->active_at) / DOZE_DIVISOR;
    ns = until.tv_nsec + (ns < LONGEST_DOZE_NS ? ns : LONGEST_DOZE_NS);
    until = (struct timespec){until.tv_sec + ns / 1000000000, ns % 1000000000};
    pthread_mutex_lock(&clerk->mutex);
    if (now_ns() - clerk->active_at > SPIN_NS) pthread_cond_timedwait(&clerk->wake, &clerk->mutex, &until);
    pthread_mutex_unlock(&clerk->mutex);
}

static void *attend(void *argument) {
    struct clerk *clerk = argument;
    int64_t answered = 0, rows_answered = 0;
    for (unsigned spins = 1; !clerk->is_stopping; spins++) {
        int64_t ticket = clerk->box->flags[POSTED], rows_ticket = clerk->box->flags[ROWS_POSTED];
        if (rows_ticket != rows_answered) {
            answer_rows(clerk, rows_answered = rows_ticket);
            clerk->active_at = now_ns();
        } else if (ticket != answered) {
            int has_cpu_work = clerk->box->flags[HAS_CPU_WORK];
            answer(clerk->box, answered = ticket);
            clerk->active_at = now_ns();
            if (has_cpu_work) clerk->computed_at = clerk->active_at;
        } else if (spins % 1024) {
            spin_once();
        } else {
            now_ns() - clerk->active_at > SPIN_NS ? doze(clerk) : (void)sched_yield();
        }
    }
    return NULL;
}

struct clerk *strata_mailbox_start(struct mailbox *box) {
    struct clerk *clerk = malloc(sizeof *clerk);
    *clerk = (struct clerk){box, .computed_at = -TEAM_AWAKE_NS, .mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&clerk->thread, NULL, attend, clerk)) return free(clerk), NULL;
    pthread_setname_np(clerk->thread, "strata-mailbox");
    return clerk;
}

// The GPU cannot wake a thread, so the worker does at the start of each step.
void strata_mailbox_wake(struct clerk *clerk) {
    pthread_mutex_lock(&clerk->mutex);
    clerk->active_at = now_ns();
    pthread_cond_signal(&clerk->wake);
    pthread_mutex_unlock(&clerk->mutex);
}

void strata_mailbox_stop(struct clerk *clerk) {
    clerk->is_stopping = 1;
    strata_mailbox_wake(clerk);
    pthread_join(clerk->thread, NULL);
    free(clerk);
}
