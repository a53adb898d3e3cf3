// A queue behind a descriptor, for completion channels and the CM's event channels. The descriptor
// counts notices, and blocks or not as its user has set it.
#include "card.h"

bool notices_open(struct notices *queue) {
  *queue = (struct notices){.fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), .mutex = PTHREAD_MUTEX_INITIALIZER};
  return queue->fd >= 0;
}

void notices_close(struct notices *queue) { close(queue->fd); }

void notices_add(struct notices *queue, struct notice *notice) {
  notice->next = NULL;
  pthread_mutex_lock(&queue->mutex);
  if (queue->oldest) {
    queue->newest->next = notice;
  } else {
    queue->oldest = notice;
  }
  queue->newest = notice;
  pthread_mutex_unlock(&queue->mutex);
  eventfd_write(queue->fd, 1);
}

// Takes the oldest notice, or returns NULL with errno set. `on_taken` runs under the lock, so whoever
// withdraws a subject either gets its notice or sees what `on_taken` did.
struct notice *notices_wait(struct notices *queue, void (*on_taken)(struct notice *)) {
  struct notice *notice = NULL;
  eventfd_t count;
  // A withdrawn notice leaves its count behind.
  while (!notice && eventfd_read(queue->fd, &count) == 0) {
    pthread_mutex_lock(&queue->mutex);
    notice = queue->oldest;
    if (notice) {
      queue->oldest = notice->next;
      on_taken(notice);
    }
    pthread_mutex_unlock(&queue->mutex);
  }
  return notice;
}

// Takes the oldest notice about `subject`, if there is one.
struct notice *notices_withdraw(struct notices *queue, void *subject) {
  pthread_mutex_lock(&queue->mutex);
  struct notice *before = NULL, *notice = queue->oldest;
  while (notice && notice->subject != subject) {
    before = notice;
    notice = notice->next;
  }
  if (notice) {
    *(before ? &before->next : &queue->oldest) = notice->next;
    if (queue->newest == notice) queue->newest = before;
  }
  pthread_mutex_unlock(&queue->mutex);
  return notice;
}
