// The one device, which describes itself as a Mellanox card on InfiniBand, and registers for free.
#include "card.h"

#include <dlfcn.h>
#include <stddef.h>

// The header puts inline wrappers in front of these two.
#undef ibv_query_port
#undef ibv_reg_mr

enum { MELLANOX = 0x02c9, CONNECTX_6 = 4123, KEY = 7 };

struct ibv_device the_device = {.name = "null0", .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};

struct ibv_device **ibv_get_device_list(int *count) {
  struct ibv_device **list = allocate(2, sizeof *list);
  list[0] = &the_device;
  if (count) *count = 1;
  return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

__be64 ibv_get_device_guid(struct ibv_device *device) { return htobe64(1); }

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

int ibv_dereg_mr(struct ibv_mr *region) {
  free(region);
  return 0;
}

// A build with the `dlopen` feature looks symbols up in the libraries that it names, past anything
// preloaded. It is given this library, whose dependencies supply what it lacks.
void *dlopen(const char *name, int flags) {
  void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
  bool is_rdma = name && (strcmp(name, "libibverbs.so.1") == 0 || strcmp(name, "librdmacm.so.1") == 0);
  Dl_info this_library;
  if (is_rdma && dladdr(&the_device, &this_library)) name = this_library.dli_fname;
  return real(name, flags);
}
