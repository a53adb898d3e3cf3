// What the parts of the null card share. README.md says what it is for.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

// The limits of a ConnectX card, more or less.
enum { MAX_SEGMENTS = 30, MAX_INLINE = 828, SMALL_RECEIVE = 64, MAX_DEPTH = 32768, MAX_QUEUE_PAIRS = 1 << 20 };
enum { MAX_CARDS = 8 };

#define INTERNAL __attribute__((visibility("hidden")))

// The data path takes these, since a provider's own locks are spinlocks too.
struct spinlock {
  atomic_bool taken;
};

static inline void acquire(struct spinlock *lock) {
  for (unsigned spins = 1; atomic_exchange_explicit(&lock->taken, true, memory_order_acquire); spins++) {
    // The holder may have been descheduled.
    if (spins % 256 == 0) sched_yield();
  }
}

static inline void release(struct spinlock *lock) {
  atomic_store_explicit(&lock->taken, false, memory_order_release);
}

// Zeroed memory. A benchmark that runs out has nothing left to measure.
static inline void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (!memory) abort();
  return memory;
}

static inline unsigned power_of_two_above(unsigned number) { return number ? 2u << (31 - __builtin_clz(number)) : 1; }

static inline int fail_with(int error) {
  errno = error;
  return -1;
}

// Something for a descriptor to announce, and the queue of them behind that descriptor.
struct notice {
  struct notice *next;
  void *subject;
};

struct notices {
  int fd;
  pthread_mutex_t mutex;
  struct notice *oldest, *newest;
};

// notices.c
INTERNAL bool notices_open(struct notices *queue);
INTERNAL void notices_close(struct notices *queue);
INTERNAL void notices_add(struct notices *queue, struct notice *notice);
INTERNAL struct notice *notices_wait(struct notices *queue, void (*on_taken)(struct notice *));
INTERNAL struct notice *notices_withdraw(struct notices *queue, void *subject);

// device.c
INTERNAL extern struct ibv_device cards[MAX_CARDS];
INTERNAL extern bool has_dma_buf;
// Where a segment's bytes really are, which for a dma-buf is not at their address.
INTERNAL char *bytes_of(const struct ibv_sge *segment);

// wire.c. Times are in nanoseconds, and mean something only if it has a wire.
INTERNAL extern bool has_wire;
INTERNAL extern int card_count;
INTERNAL extern uint64_t wire_delay;
INTERNAL uint64_t wire_clock(void);
// Returns when the last of these bytes arrives.
INTERNAL uint64_t wire_carry(const struct ibv_device *card, bool is_outward, uint32_t length);
INTERNAL void wire_copy(char *to, const char *from, uint32_t length);

// completions.c. With a wire, a completion is hidden until it is `due`.
INTERNAL void add_completion(struct ibv_cq *queue, const struct ibv_wc *completion, uint64_t due);
INTERNAL int poll_completions(struct ibv_cq *queue, int room, struct ibv_wc *out);
INTERNAL int arm_completions(struct ibv_cq *queue, int solicited_only);

// queue_pairs.c
INTERNAL int post_sends(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **refused);
INTERNAL int post_receives(struct ibv_qp *pair, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
