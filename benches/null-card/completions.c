// Completion queues and their channels.
#include "card.h"

enum { CACHE_LINE = 64 };

struct channel {
  struct ibv_comp_channel public;
  struct notices events;
};

// Any thread adds to it, under the lock. One thread at a time polls it, and needs the lock only with a wire.
struct queue {
  struct ibv_cq public;
  struct ibv_wc *entries;
  // With a wire: when each entry can be seen. They are kept in that order.
  uint64_t *due;
  unsigned mask;
  atomic_uint unacknowledged;
  char before_writers[CACHE_LINE];
  struct spinlock lock;
  bool armed;
  atomic_uint added;
  // A copy of `polled` that is read afresh only when the queue seems full.
  unsigned known_polled;
  char before_poller[CACHE_LINE];
  atomic_uint polled;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  struct channel *channel = allocate(1, sizeof *channel);
  if (!notices_open(&channel->events)) {
    free(channel);
    return NULL;
  }
  channel->public.context = context;
  channel->public.fd = channel->events.fd;
  return &channel->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *public) {
  notices_close(&((struct channel *)public)->events);
  free(public);
  return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user_data, struct ibv_comp_channel *channel,
                             int vector) {
  struct queue *queue = allocate(1, sizeof *queue);
  queue->mask = power_of_two_above(size) - 1;
  queue->entries = allocate(queue->mask + 1, sizeof *queue->entries);
  if (has_wire) queue->due = allocate(queue->mask + 1, sizeof *queue->due);
  queue->public.context = context;
  queue->public.channel = channel;
  queue->public.cq_context = user_data;
  queue->public.cqe = queue->mask;
  return &queue->public;
}

int ibv_destroy_cq(struct ibv_cq *public) {
  struct queue *queue = (struct queue *)public;
  struct channel *channel = (struct channel *)public->channel;
  for (struct notice *unread; channel && (unread = notices_withdraw(&channel->events, queue));) free(unread);
  while (queue->unacknowledged > 0) sched_yield();
  free(queue->entries);
  free(queue->due);
  free(queue);
  return 0;
}

static void notify(struct queue *queue) {
  struct notice *event = allocate(1, sizeof *event);
  event->subject = queue;
  notices_add(&((struct channel *)queue->public.channel)->events, event);
}

// Under the lock. Moves up the entries before `place` that are due later, and returns the place that this frees.
static unsigned make_way(struct queue *queue, unsigned place, uint64_t due) {
  for (unsigned mask = queue->mask; place != queue->polled && queue->due[(place - 1) & mask] > due; place--) {
    queue->entries[place & mask] = queue->entries[(place - 1) & mask];
    queue->due[place & mask] = queue->due[(place - 1) & mask];
  }
  queue->due[place & queue->mask] = due;
  return place;
}

void add_completion(struct ibv_cq *public, const struct ibv_wc *completion, uint64_t due) {
  struct queue *queue = (struct queue *)public;
  acquire(&queue->lock);
  unsigned added = atomic_load_explicit(&queue->added, memory_order_relaxed);
  if (added - queue->known_polled > queue->mask) {
    queue->known_polled = atomic_load_explicit(&queue->polled, memory_order_acquire);
    // An overrun would make every figure meaningless.
    if (added - queue->known_polled > queue->mask) abort();
  }
  queue->entries[(has_wire ? make_way(queue, added, due) : added) & queue->mask] = *completion;
  atomic_store_explicit(&queue->added, added + 1, memory_order_release);
  bool notifies = queue->armed && public->channel;
  queue->armed = false;
  release(&queue->lock);
  if (notifies) notify(queue);
}

static int take_due(struct queue *queue, int room, struct ibv_wc *out) {
  uint64_t now = wire_clock();
  int count = 0;
  acquire(&queue->lock);
  unsigned polled = queue->polled;
  while (count < room && polled != queue->added && queue->due[polled & queue->mask] <= now) {
    out[count++] = queue->entries[polled++ & queue->mask];
  }
  atomic_store_explicit(&queue->polled, polled, memory_order_release);
  release(&queue->lock);
  return count;
}

int poll_completions(struct ibv_cq *public, int room, struct ibv_wc *out) {
  struct queue *queue = (struct queue *)public;
  unsigned polled = atomic_load_explicit(&queue->polled, memory_order_relaxed);
  unsigned count = atomic_load_explicit(&queue->added, memory_order_acquire) - polled;
  if (count == 0) return 0;
  if (has_wire) return take_due(queue, room, out);
  if (count > (unsigned)room) count = room;
  for (unsigned i = 0; i < count; i++) out[i] = queue->entries[(polled + i) & queue->mask];
  atomic_store_explicit(&queue->polled, polled + count, memory_order_release);
  return count;
}

int arm_completions(struct ibv_cq *public, int solicited_only) {
  struct queue *queue = (struct queue *)public;
  acquire(&queue->lock);
  // No thread watches the clock, so a completion that is on its way is announced early.
  bool notifies = has_wire && public->channel && queue->added != queue->polled;
  queue->armed = !notifies;
  release(&queue->lock);
  if (notifies) notify(queue);
  return 0;
}

static void count_event(struct notice *event) { ((struct queue *)event->subject)->unacknowledged++; }

int ibv_get_cq_event(struct ibv_comp_channel *public, struct ibv_cq **queue, void **user_data) {
  struct notice *event = notices_wait(&((struct channel *)public)->events, count_event);
  if (!event) return -1;
  *queue = event->subject;
  *user_data = (*queue)->cq_context;
  free(event);
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq *public, unsigned count) { ((struct queue *)public)->unacknowledged -= count; }
