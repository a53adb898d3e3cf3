// The devices, which describe themselves as Mellanox cards on InfiniBand, and register for free.
#include "card.h"

#include <dlfcn.h>
#include <stddef.h>
#include <sys/mman.h>

// The header puts inline wrappers in front of these two.
#undef ibv_query_port
#undef ibv_reg_mr

enum { MELLANOX = 0x02c9, CONNECTX_6 = 4123, KEY = 7 };

#define CARD(number) {.name = "null" #number, .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB}
struct ibv_device cards[MAX_CARDS] = {CARD(0), CARD(1), CARD(2), CARD(3), CARD(4), CARD(5), CARD(6), CARD(7)};

struct ibv_device **ibv_get_device_list(int *count) {
  struct ibv_device **list = allocate(card_count + 1, sizeof *list);
  for (int i = 0; i < card_count; i++) list[i] = &cards[i];
  if (count) *count = card_count;
  return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

__be64 ibv_get_device_guid(struct ibv_device *device) { return htobe64(1 + (device - cards)); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  struct ibv_context *context = allocate(1, sizeof *context);
  context->device = device;
  context->num_comp_vectors = 1;
  // Neither ever becomes readable.
  context->cmd_fd = eventfd(0, EFD_CLOEXEC);
  context->async_fd = eventfd(0, EFD_CLOEXEC);
  context->ops.post_send = post_sends;
  context->ops.post_recv = post_receives;
  context->ops.poll_cq = poll_completions;
  context->ops.req_notify_cq = arm_completions;
  return context;
}

int ibv_close_device(struct ibv_context *context) {
  close(context->cmd_fd);
  close(context->async_fd);
  free(context);
  return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  eventfd_t count;
  return eventfd_read(context->async_fd, &count);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
  memset(limits, 0, sizeof *limits);
  limits->vendor_id = MELLANOX;
  limits->vendor_part_id = CONNECTX_6;
  limits->node_guid = ibv_get_device_guid(context->device);
  limits->phys_port_cnt = limits->max_pkeys = 1;
  limits->max_qp = limits->max_cq = limits->max_mr = limits->max_pd = MAX_QUEUE_PAIRS;
  limits->max_qp_wr = MAX_DEPTH;
  limits->max_sge = limits->max_sge_rd = MAX_SEGMENTS;
  limits->max_cqe = (1 << 22) - 1;
  limits->max_mr_size = UINT64_MAX;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = 16;
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out) {
  enum { LINK_UP = 5, FOUR_LANES = 2, HDR = 64 };
  // This entry point promises only the fields ahead of `flags`.
  struct ibv_port_attr *port = memset(out, 0, offsetof(struct ibv_port_attr, flags));
  port->state = IBV_PORT_ACTIVE;
  port->phys_state = LINK_UP;
  port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  port->active_width = FOUR_LANES;
  port->active_speed = HDR;
  port->max_mtu = port->active_mtu = IBV_MTU_4096;
  port->max_msg_sz = 1 << 30;
  port->lid = port->gid_tbl_len = port->pkey_tbl_len = 1;
  return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
  gid->global.subnet_prefix = htobe64(0xfe80ull << 48);
  gid->global.interface_id = ibv_get_device_guid(context->device);
  return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t size) {
  memset(entry, 0, size);
  entry->port_num = port;
  entry->gid_index = index;
  entry->gid_type = IBV_GID_TYPE_IB;
  return ibv_query_gid(context, port, index, &entry->gid);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags,
                             size_t size) {
  return room > 0 && _ibv_query_gid_ex(context, 1, 0, entries, flags, size) == 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct ibv_pd *domain = allocate(1, sizeof *domain);
  domain->context = context;
  return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
  free(domain);
  return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access) {
  struct ibv_mr *region = allocate(1, sizeof *region);
  region->context = domain->context;
  region->pd = domain;
  region->addr = start;
  region->length = length;
  region->lkey = region->rkey = KEY;
  return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length, uint64_t iova, unsigned access) {
  return ibv_reg_mr(domain, start, length, access);
}

// A dma-buf here is a file, and has a key of its own, which says how far its mapping is from its addresses.
bool has_dma_buf;
static uintptr_t shifts[1024];
static atomic_uint last_key = KEY;

char *bytes_of(const struct ibv_sge *segment) {
  return (char *)(segment->addr + (segment->lkey <= last_key ? shifts[segment->lkey] : 0));
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t length, uint64_t iova, int fd,
                                 int access) {
  char *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, offset);
  if (start == MAP_FAILED) return NULL;
  struct ibv_mr *region = ibv_reg_mr(domain, start, length, access);
  region->lkey = region->rkey = ++last_key;
  if (region->lkey >= sizeof shifts / sizeof *shifts) abort();
  shifts[region->lkey] = (uintptr_t)start - iova;
  has_dma_buf = true;
  return region;
}

int ibv_dereg_mr(struct ibv_mr *region) {
  if (region->lkey != KEY) munmap(region->addr, region->length);
  free(region);
  return 0;
}

// A build with the `dlopen` feature looks symbols up in the libraries that it names, past anything
// preloaded. It is given this library, whose dependencies supply what it lacks.
void *dlopen(const char *name, int flags) {
  void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  bool is_rdma = name && (strcmp(name, "libibverbs.so.1") == 0 || strcmp(name, "librdmacm.so.1") == 0);
  Dl_info this_library;
  if (is_rdma && dladdr(cards, &this_library)) name = this_library.dli_fname;
  return real(name, flags);
}
