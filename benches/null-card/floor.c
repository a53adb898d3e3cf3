// The least that a round trip can cost on the null card: an echo on bare verbs.
// Usage: floor THREADS [BYTES]. With BYTES, that many go between registered buffers, and the server sends
// back the buffer that it received into. Otherwise 64 go inline. THREADS is 1 or 2. Prints JSON.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SMALL = 64, DEPTH = 16 };

static unsigned size = SMALL, round_trips = 2000000;
static int in_place;

struct end {
  struct ibv_qp *pair;
  struct ibv_mr *region;
  unsigned sent;
  // What is received lands in the first half. The client sends from the second.
  char *buffer;
} __attribute__((aligned(64)));

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "floor: %s failed\n", what);
  exit(1);
}

static void post_receive(struct end *end) {
  struct ibv_sge space = {(uintptr_t)end->buffer, size, end->region->lkey};
  struct ibv_recv_wr request = {.sg_list = &space, .num_sge = 1}, *refused;
  require(ibv_post_recv(end->pair, &request, &refused) == 0, "ibv_post_recv");
}

static void send_bytes(struct end *end, const char *bytes) {
  struct ibv_sge source = {(uintptr_t)bytes, size, end->region->lkey};
  struct ibv_send_wr request = {.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_SEND}, *refused;
  request.send_flags = (in_place ? 0 : IBV_SEND_INLINE) | (++end->sent % DEPTH == 0 ? IBV_SEND_SIGNALED : 0);
  require(ibv_post_send(end->pair, &request, &refused) == 0, "ibv_post_send");
}

// Returns the next message, a small one in `bytes`, and posts its receive again.
static char *receive_bytes(struct end *end, char *bytes) {
  for (struct ibv_wc done;;) {
    if (ibv_poll_cq(end->pair->recv_cq, 1, &done) == 0) continue;
    require(done.status == IBV_WC_SUCCESS, "a request");
    if (done.opcode == IBV_WC_RECV) break;
  }
  if (!in_place) memcpy(bytes, end->buffer, SMALL);
  post_receive(end);
  return in_place ? end->buffer : bytes;
}

static void answer(struct end *server) {
  char bytes[SMALL];
  send_bytes(server, receive_bytes(server, bytes));
}

static void *serve(void *server) {
  for (unsigned i = 0; i < round_trips; i++) answer(server);
  return NULL;
}

static void open_end(struct end *end, struct ibv_pd *domain) {
  struct ibv_cq *completions = ibv_create_cq(domain->context, 2 * DEPTH, NULL, NULL, 0);
  struct ibv_qp_init_attr wanted = {.send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RC};
  wanted.cap = (struct ibv_qp_cap){DEPTH, 1, 1, 1, SMALL};
  end->pair = ibv_create_qp(domain, &wanted);
  require(posix_memalign((void **)&end->buffer, 4096, 2 * size) == 0, "allocating");
  memset(end->buffer, 1, 2 * size);
  end->region = ibv_reg_mr(domain, end->buffer, 2 * size, IBV_ACCESS_LOCAL_WRITE);
  require(end->pair && end->region, "making a queue pair");
}

// A real card needs three steps and an address for this.
static void aim(struct end *end, struct end *peer) {
  struct ibv_qp_attr ready = {.qp_state = IBV_QPS_RTS, .dest_qp_num = peer->pair->qp_num};
  require(ibv_modify_qp(end->pair, &ready, IBV_QP_STATE | IBV_QP_DEST_QPN) == 0, "ibv_modify_qp");
  post_receive(end);
}

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments) {
  int threads = count >= 2 ? atoi(arguments[1]) : 0;
  require(threads == 1 || threads == 2, "reading the number of threads, 1 or 2,");
  if ((in_place = count > 2)) {
    size = atoi(arguments[2]);
    require(size >= SMALL && size <= 1 << 30, "reading a size from 64 to 2^30");
    round_trips = 10 + 1000000000 / (size + 1000);
  }
  struct ibv_device **devices = ibv_get_device_list(NULL);
  require(devices && devices[0], "finding a device");
  struct ibv_pd *domain = ibv_alloc_pd(ibv_open_device(devices[0]));
  static struct end client, server;
  open_end(&client, domain);
  open_end(&server, domain);
  aim(&client, &server);
  aim(&server, &client);

  pthread_t thread;
  require(threads == 1 || pthread_create(&thread, NULL, serve, &server) == 0, "pthread_create");
  char *request = client.buffer + size, reply[SMALL];
  double began = nanoseconds();
  for (unsigned i = 0; i < round_trips; i++) {
    memcpy(request, &i, sizeof i);
    send_bytes(&client, request);
    if (threads == 1) answer(&server);
    require(memcmp(request, receive_bytes(&client, reply), SMALL) == 0, "comparing the reply");
  }
  printf("{\"calls_per_sec\":%.0f}\n", round_trips / (nanoseconds() - began) * 1e9);
}
