// Preload this, and SIGUSR1 moves every queue pair of the process to the error state, as a card's
// fault would. Neither the program nor its peer is told.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

// A plain dlsym would get the oldest version, which has another ABI.
#define VERBS(name) ((__typeof__(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

enum { MOST = 256 };
static struct ibv_qp *open_ones[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t requests;

static void replace(struct ibv_qp *old, struct ibv_qp *new) {
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < MOST && open_ones[at] != old) at++;
  if (at < MOST) open_ones[at] = new;
  pthread_mutex_unlock(&lock);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  struct ibv_qp *qp = VERBS(ibv_create_qp)(pd, attr);
  if (qp) replace(NULL, qp);
  return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  replace(qp, NULL);
  return VERBS(ibv_destroy_qp)(qp);
}

static void on_signal(int number) { sem_post(&requests); }

static _Noreturn void *serve(void *unused) {
  struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
  for (;;) {
    if (sem_wait(&requests)) continue;
    pthread_mutex_lock(&lock);
    for (int at = 0; at < MOST; at++)
      if (open_ones[at]) VERBS(ibv_modify_qp)(open_ones[at], &error, IBV_QP_STATE);
    pthread_mutex_unlock(&lock);
  }
}

__attribute__((constructor)) static void start(void) {
  pthread_t thread;
  sem_init(&requests, 0, 0);
  signal(SIGUSR1, on_signal);
  pthread_create(&thread, NULL, serve, NULL);
}
