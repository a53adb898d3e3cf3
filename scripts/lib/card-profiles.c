// Imposes a card's limits and habits on a software device. Preload it, and name the provider in
// RDMA_TEST_CARD. The real libraries and the kernel still do all the work.
//
// The profiles are models, read from the providers' source in rdma-core and Linux 6.12. None has
// been compared with a card. docs/testing.md describes them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// The header wraps these in macros.
#undef ibv_query_port
#undef ibv_reg_mr

struct profile {
  const char *name;
  uint32_t vendor_id;
  uint32_t max_inline;
  // Too much inline data fails the creation and leaves errno as it was.
  bool refuses_silently;
  // Any inline size is granted, and then the flag has no effect: the key must be valid.
  bool ignores_inline;
  uint32_t max_send_sge, max_recv_sge;
  // Bytes of locked memory for each send slot, and pages beside the rings. 0 pins nothing.
  size_t send_entry, extra_pages;
  // Replaces the errno of any failure to create a completion queue.
  int cq_errno;
  // What a post returns once the queue pair has been stopped. 0 takes it, to be flushed.
  int stopped_post;
  // The doorbell counts the receives of one post in eight bits.
  bool narrow_doorbell;
  // It takes a dma-buf. Its library copies a receive of up to this many bytes with the CPU.
  uint32_t small_receive;
};

static const struct profile profiles[] = {
    {"mlx5", 0x02c9, .max_inline = 828, .max_send_sge = 30, .max_recv_sge = 30, .send_entry = 512,
     .small_receive = 64},
    {"irdma", 0x8086, .max_inline = 101, .max_send_sge = 13, .max_recv_sge = 13, .send_entry = 512,
     .extra_pages = 2},
    {"bnxt_re", 0x14e4, .max_inline = 96, .refuses_silently = true, .max_send_sge = 6,
     .max_recv_sge = 6, .send_entry = 512, .extra_pages = 5},
    {"erdma", 0x1ded, .max_inline = 96, .max_send_sge = 6, .max_recv_sge = 1, .send_entry = 128,
     .cq_errno = EIO, .stopped_post = -EIO},
    {"cxgb4", 0x1425, .max_inline = 280, .max_send_sge = 17, .max_recv_sge = 4},
    {"mana", 0, .ignores_inline = true, .max_send_sge = 15, .max_recv_sge = 15, .send_entry = 512,
     .stopped_post = EINVAL, .narrow_doorbell = true},
};

static const struct profile *card;
static bool has_no_guid;

__attribute__((constructor)) static void choose_profile(void) {
  const char *name = getenv("RDMA_TEST_CARD");
  for (size_t i = 0; name && i < sizeof profiles / sizeof *profiles; i++)
    if (strcmp(profiles[i].name, name) == 0) card = &profiles[i];
  has_no_guid = getenv("RDMA_TEST_CARD_NO_GUID");
  if (card) return;
  fprintf(stderr, "RDMA_TEST_CARD names no card profile\n");
  _exit(2);
}

// The library's own function. This layer is not linked to it, so a plain call or dlsym would get
// the oldest version, which has another ABI.
#define VERBS(name) ((__typeof__(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))
#define CM(name) ((__typeof__(&name))dlvsym(RTLD_NEXT, #name, "RDMACM_1.0"))

// Appends "THREAD CALL NUMBER" to the file that RDMA_TEST_CARD_LOG names, if it is set.
static void record(const char *call, unsigned number) {
  const char *path = getenv("RDMA_TEST_CARD_LOG");
  if (!path) return;
  int before = errno;
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  int log = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  dprintf(log, "%s %s %u\n", thread, call, number);
  close(log);
  errno = before;
}

// ---- Pinned queues

// A card's rings count against the locked-memory limit, and those of rxe and siw do not. A dummy
// registration makes the kernel count them.
struct pin {
  struct pin *next;
  const void *queue;
  struct ibv_pd *pd;
  struct ibv_mr *mr;
  void *memory;
  size_t size;
};

static struct pin *pins;
static pthread_mutex_t pins_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t ring_bytes(size_t entries, size_t entry) {
  size_t bytes = getpagesize();
  while (bytes < entries * entry) bytes *= 2;
  return bytes;
}

static void release(struct pin *pin) {
  int before = errno;
  if (pin->mr) VERBS(ibv_dereg_mr)(pin->mr);
  if (pin->pd) VERBS(ibv_dealloc_pd)(pin->pd);
  munmap(pin->memory, pin->size);
  free(pin);
  errno = before;
}

// Returns false, with errno set, if the kernel refuses.
static bool pin(const void *queue, struct ibv_context *context, size_t size) {
  if (!card->send_entry) return true;
  struct pin *new = calloc(1, sizeof *new);
  new->queue = queue;
  new->size = size;
  new->memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  new->pd = VERBS(ibv_alloc_pd)(context);
  if (new->pd) new->mr = VERBS(ibv_reg_mr)(new->pd, new->memory, size, IBV_ACCESS_LOCAL_WRITE);
  if (!new->mr) {
    release(new);
    return false;
  }
  pthread_mutex_lock(&pins_lock);
  new->next = pins;
  pins = new;
  pthread_mutex_unlock(&pins_lock);
  return true;
}

static void unpin(const void *queue) {
  pthread_mutex_lock(&pins_lock);
  struct pin **link = &pins;
  while (*link && (*link)->queue != queue) link = &(*link)->next;
  struct pin *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&pins_lock);
  if (found) release(found);
}

// ---- Posting

// A guest has one provider, so one copy of its operations serves every context.
static struct ibv_context_ops provider;

static bool is_refused_as_stopped(const struct ibv_qp *qp) {
  return card->stopped_post && qp->state == IBV_QPS_ERR;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
  for (struct ibv_send_wr *request = first; request; request = request->next) {
    *bad = request;
    if (is_refused_as_stopped(qp)) return card->stopped_post;
    if ((uint32_t)request->num_sge > card->max_send_sge) return EINVAL;
    struct ibv_send_wr alone = *request, *ignored;
    alone.next = NULL;
    if (card->ignores_inline) alone.send_flags &= ~IBV_SEND_INLINE;
    size_t length = 0;
    for (int i = 0; i < alone.num_sge; i++) length += alone.sg_list[i].length;
    if (alone.send_flags & IBV_SEND_INLINE && length > card->max_inline) return EINVAL;
    int result = provider.post_send(qp, &alone, &ignored);
    if (result) return result;
  }
  return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
  *bad = first;
  if (is_refused_as_stopped(qp)) return card->stopped_post;
  unsigned count = 0;
  for (struct ibv_recv_wr *request = first; request; request = request->next) count++;
  // The post succeeds, and the card never hears of the rest.
  if (card->narrow_doorbell) count %= 256;
  for (struct ibv_recv_wr *request = first; count--; request = request->next) {
    struct ibv_recv_wr alone = *request, *ignored;
    alone.next = NULL;
    *bad = request;
    if ((uint32_t)request->num_sge > card->max_recv_sge) return EINVAL;
    // The peer chooses a message's size, so any receive may be a small one. This faults on a dma-buf.
    for (uint32_t i = 0, passed = 0; i < (uint32_t)alone.num_sge && passed < card->small_receive; i++) {
      if (alone.sg_list[i].length) (void)*(volatile char *)alone.sg_list[i].addr;
      passed += alone.sg_list[i].length;
    }
    int result = provider.post_recv(qp, &alone, &ignored);
    if (result) return result;
  }
  return 0;
}

// ---- Devices

// Under any profile, a device whose name begins with "efa" has no transport type, like Amazon's.
struct ibv_device **ibv_get_device_list(int *count) {
  record(__func__, 0);
  struct ibv_device **list = VERBS(ibv_get_device_list)(count);
  for (struct ibv_device **device = list; device && *device; device++)
    if (strncmp((*device)->name, "efa", 3) == 0) (*device)->transport_type = IBV_TRANSPORT_UNSPECIFIED;
  return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  record(__func__, 0);
  struct ibv_context *context = VERBS(ibv_open_device)(device);
  if (!context) return NULL;
  // Posting is an inline function that calls through this table.
  provider = context->ops;
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  // As many as a card has. They all lead to the first of the device beneath.
  context->num_comp_vectors = 63;
  return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  int result = VERBS(ibv_query_device)(context, attr);
  if (result) return result;
  // siw needs its own workarounds, which go by its vendor, for any SEND of a page or more.
  if (!getenv("RDMA_TEST_CARD_OWN_VENDOR")) attr->vendor_id = card->vendor_id;
  snprintf(attr->fw_ver, sizeof attr->fw_ver, "modelled %s", card->name);
  // The kernel reports the smaller of the two.
  if (attr->max_sge > (int)card->max_recv_sge) attr->max_sge = card->max_recv_sge;
  if (has_no_guid) attr->node_guid = 0;
  return 0;
}

// With RDMA_TEST_CARD_INFINIBAND a port says that it is native. The kernel knows better, so this shows
// only what happens before a connection is made.
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
  int result = VERBS(ibv_query_port)(context, port, attr);
  if (getenv("RDMA_TEST_CARD_INFINIBAND")) ((struct ibv_port_attr *)attr)->link_layer = IBV_LINK_LAYER_INFINIBAND;
  return result;
}

// ---- An SR-IOV function that has not been given a GUID

__be64 ibv_get_device_guid(struct ibv_device *device) {
  return has_no_guid ? 0 : VERBS(ibv_get_device_guid)(device);
}

static bool is_cm_channel(int fd) {
  struct stat file, cm;
  return fstat(fd, &file) == 0 && stat("/dev/infiniband/rdma_cm", &cm) == 0 && file.st_rdev == cm.st_rdev;
}

// As in the kernel's rdma_user_cm.h, which cannot be included beside librdmacm's header.
enum { QUERY_ROUTE = 5, QUERY = 19, OF_ADDRESS = 0 };
struct query {
  uint32_t command, lengths;
  uint64_t response;
  uint32_t id, option;
};

// librdmacm learns an id's device from the GUID at the head of the kernel's answers to two queries.
ssize_t write(int fd, const void *bytes, size_t size) {
  ssize_t result = syscall(SYS_write, fd, bytes, size);
  const struct query *query = bytes;
  if (has_no_guid && result == sizeof *query && is_cm_channel(fd) &&
      (query->command == QUERY_ROUTE || (query->command == QUERY && query->option == OF_ADDRESS)))
    memset((void *)query->response, 0, sizeof(__be64));
  return result;
}

// ---- Queues

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
  record(__func__, entries);
  record("vector", vector);
  struct ibv_cq *cq = VERBS(ibv_create_cq)(context, entries, user, channel, 0);
  if (cq && pin(cq, context, ring_bytes(entries + 1, 64))) return cq;
  int cause = card->cq_errno ? card->cq_errno : errno;
  if (cq) VERBS(ibv_destroy_cq)(cq);
  errno = cause;
  return NULL;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
  unpin(cq);
  return VERBS(ibv_destroy_cq)(cq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  struct ibv_qp_cap asked = attr->cap;
  record(__func__, asked.max_inline_data);
  if (asked.max_send_sge > card->max_send_sge || asked.max_recv_sge > card->max_recv_sge ||
      (asked.max_inline_data > card->max_inline && !card->ignores_inline)) {
    if (!card->refuses_silently) errno = EINVAL;
    return NULL;
  }
  // The device beneath has a limit of its own, which mana's answer must not show.
  if (card->ignores_inline) attr->cap.max_inline_data = 0;
  struct ibv_qp *qp = VERBS(ibv_create_qp)(pd, attr);
  attr->cap.max_inline_data = asked.max_inline_data;
  // Each segment of a receive takes 16 B of its entry.
  size_t recv_entry = asked.max_recv_sge > 4 ? 16 * asked.max_recv_sge : 64;
  // mlx5 has 192 B ahead of a SEND's segments.
  size_t send_entry = 16 * asked.max_send_sge + (strcmp(card->name, "mlx5") == 0 ? 192 : 0);
  if (send_entry < card->send_entry) send_entry = card->send_entry;
  size_t rings = ring_bytes(asked.max_send_wr, send_entry) + ring_bytes(asked.max_recv_wr, recv_entry);
  if (!qp || pin(qp, pd->context, rings + card->extra_pages * getpagesize())) return qp;
  int cause = errno;
  VERBS(ibv_destroy_qp)(qp);
  errno = cause;
  return NULL;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  unpin(qp);
  return VERBS(ibv_destroy_qp)(qp);
}

// RDMA_TEST_CARD_OLD_KERNEL stands for a kernel that does not copy pinned pages at a fork.
enum ibv_fork_status ibv_is_fork_initialized(void) {
  return getenv("RDMA_TEST_CARD_OLD_KERNEL") ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

// ---- Device memory

// A dma-buf here is a file. The device beneath is given a mapping of it, under the addresses that were asked for.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  errno = EOPNOTSUPP;
  void *start = card->small_receive ? mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset) : MAP_FAILED;
  if (start == MAP_FAILED) return NULL;
  __typeof__(&ibv_reg_mr_iova2) beneath = dlvsym(RTLD_NEXT, "ibv_reg_mr_iova2", "IBVERBS_1.8");
  struct ibv_mr *mr = beneath(pd, start, length, iova, access);
  // The kernel has pinned the pages, and needs the mapping no more.
  int cause = errno;
  munmap(start, length);
  errno = cause;
  return mr;
}

// ---- Calls that are only recorded

int ibv_fork_init(void) {
  record(__func__, 0);
  return VERBS(ibv_fork_init)();
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
  record(__func__, access);
  return VERBS(ibv_reg_mr)(pd, start, length, access);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
  if (mask & IBV_QP_AV) record("traffic_class", attr->ah_attr.grh.traffic_class);
  if (mask & IBV_QP_TIMEOUT) record("ack_timeout", attr->timeout);
  return VERBS(ibv_modify_qp)(qp, attr, mask);
}

struct ibv_context **rdma_get_devices(int *count) {
  record(__func__, 0);
  return CM(rdma_get_devices)(count);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms) {
  record(__func__, 0);
  return CM(rdma_resolve_route)(id, timeout_ms);
}
