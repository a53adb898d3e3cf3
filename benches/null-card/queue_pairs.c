// Queue pairs. Posting a request carries it out: the posting thread copies the bytes, and adds the
// completions on both sides.
#include "card.h"

struct receive {
  uint64_t id;
  int segment_count;
  struct ibv_sge segments[];
};

// A SEND that found no receive, from a sender that would have retried.
struct early_send {
  struct early_send *next;
  struct ibv_send_wr request;
  struct ibv_sge copy;
  char bytes[];
};

struct pair {
  struct ibv_qp public;
  struct ibv_qp_cap sizes;
  bool signals_all, retries_when_not_ready;
  struct pair *peer;
  // Its owner, and the pair that sends to it. Guarded by `directory_mutex`.
  int references;

  // Guards the state and the rest of this.
  struct spinlock lock;
  char *receives;
  unsigned receive_size, mask, posted, consumed;
  struct early_send *early, **early_end;
  // With a wire: when the last thing that it sent arrives.
  _Atomic uint64_t arrives;
};

static pthread_mutex_t directory_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct pair *directory[MAX_QUEUE_PAIRS];
static unsigned last_number = 1;

static struct receive *receive_at(struct pair *pair, unsigned count) {
  return (struct receive *)(pair->receives + (count & pair->mask) * pair->receive_size);
}

static uint32_t length_of(const struct ibv_sge *segments, int count) {
  uint32_t length = 0;
  for (int i = 0; i < count; i++) length += segments[i].length;
  return length;
}

// `to` has room for all of `from`.
static void copy_segments(const struct ibv_sge *to, const struct ibv_sge *from, uint32_t length) {
  for (uint32_t read = 0, written = 0; length > 0;) {
    for (; read == from->length; read = 0) from++;
    for (; written == to->length; written = 0) to++;
    uint32_t step = from->length - read;
    if (step > to->length - written) step = to->length - written;
    char *target = (char *)to->addr, *source = (char *)from->addr;
    if (has_dma_buf) target = bytes_of(to), source = bytes_of(from);
    if (has_wire) {
      wire_copy(target + written, source + read, step);
    } else {
      memcpy(target + written, source + read, step);
    }
    read += step;
    written += step;
    length -= step;
  }
}

// mlx5 copies inline sends and small receives with the CPU, which faults on the addresses of a dma-buf.
static void touch(const struct ibv_sge *segments, uint32_t length) {
  for (uint32_t passed = 0; passed < length; passed += segments++->length) {
    if (segments->length) (void)*(volatile char *)segments->addr;
  }
}

static uint64_t last_arrival(const struct pair *receiver) { return has_wire && receiver->peer ? receiver->peer->arrives : 0; }

// Under the lock.
static void stop(struct pair *pair) {
  pair->public.state = IBV_QPS_ERR;
  while (pair->consumed != pair->posted) {
    struct ibv_wc flushed = {.status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->public.qp_num};
    flushed.wr_id = receive_at(pair, pair->consumed++)->id;
    add_completion(pair->public.recv_cq, &flushed, last_arrival(pair));
  }
}

// Under the receiver's lock, with a receive posted. A WRITE's bytes are already in place.
static enum ibv_wc_status consume_receive(struct pair *receiver, const struct ibv_send_wr *request, uint32_t length) {
  struct receive *receive = receive_at(receiver, receiver->consumed++);
  struct ibv_wc done = {.wr_id = receive->id, .opcode = IBV_WC_RECV, .byte_len = length};
  done.qp_num = receiver->public.qp_num;
  if (request->opcode != IBV_WR_SEND) {
    done.wc_flags = IBV_WC_WITH_IMM;
    done.imm_data = request->imm_data;
  }
  if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    done.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
  } else if (length <= length_of(receive->segments, receive->segment_count)) {
    if (has_dma_buf && length <= SMALL_RECEIVE) touch(receive->segments, length);
    copy_segments(receive->segments, request->sg_list, length);
  } else {
    done.status = IBV_WC_LOC_LEN_ERR;
  }
  add_completion(receiver->public.recv_cq, &done, last_arrival(receiver));
  return done.status == IBV_WC_SUCCESS ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR;
}

static void keep_for_later(struct pair *receiver, const struct ibv_send_wr *request, uint32_t length) {
  struct early_send *send = allocate(1, sizeof *send + length);
  send->copy = (struct ibv_sge){.addr = (uintptr_t)send->bytes, .length = length};
  copy_segments(&send->copy, request->sg_list, length);
  send->request = *request;
  send->request.sg_list = &send->copy;
  *receiver->early_end = send;
  receiver->early_end = &send->next;
}

static enum ibv_wc_status deliver(struct pair *sender, const struct ibv_send_wr *request, uint32_t length) {
  struct pair *receiver = sender->peer;
  enum ibv_wc_status status = IBV_WC_SUCCESS;
  acquire(&receiver->lock);
  if (receiver->public.state == IBV_QPS_ERR) {
    status = IBV_WC_RETRY_EXC_ERR;
  } else if (receiver->consumed != receiver->posted) {
    status = consume_receive(receiver, request, length);
  } else if (sender->retries_when_not_ready) {
    keep_for_later(receiver, request, length);
  } else {
    status = IBV_WC_RNR_RETRY_EXC_ERR;
  }
  release(&receiver->lock);
  return status;
}

static enum ibv_wc_status carry_out(struct pair *pair, const struct ibv_send_wr *request, uint32_t length) {
  if (pair->public.state != IBV_QPS_RTS || !pair->peer) return IBV_WC_WR_FLUSH_ERR;
  // Both ends are in one process, so a remote address is a local one.
  struct ibv_sge remote = {.addr = request->wr.rdma.remote_addr, .length = length};
  switch (request->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
      return deliver(pair, request, length);
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      copy_segments(&remote, request->sg_list, length);
      return deliver(pair, request, length);
    case IBV_WR_RDMA_WRITE:
      copy_segments(&remote, request->sg_list, length);
      return IBV_WC_SUCCESS;
    case IBV_WR_RDMA_READ:
      copy_segments(request->sg_list, &remote, length);
      return IBV_WC_SUCCESS;
    default:
      return IBV_WC_LOC_QP_OP_ERR;
  }
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_RDMA_READ) return IBV_WC_RDMA_READ;
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_SEND : IBV_WC_RDMA_WRITE;
}

int post_sends(struct ibv_qp *public, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
  struct pair *pair = (struct pair *)public;
  for (; request; request = request->next) {
    uint32_t length = length_of(request->sg_list, request->num_sge);
    if (has_dma_buf && request->send_flags & IBV_SEND_INLINE) touch(request->sg_list, length);
    if (has_wire && pair->peer) {
      bool is_outward = (public->qp_num < pair->peer->public.qp_num) != (request->opcode == IBV_WR_RDMA_READ);
      uint64_t arrives = wire_carry(public->context->device, is_outward, length);
      atomic_store_explicit(&pair->arrives, arrives, memory_order_relaxed);
    }
    enum ibv_wc_status status = carry_out(pair, request, length);
    if (status != IBV_WC_SUCCESS || pair->signals_all || request->send_flags & IBV_SEND_SIGNALED) {
      struct ibv_wc done = {.wr_id = request->wr_id, .status = status, .byte_len = length, .qp_num = public->qp_num};
      done.opcode = completion_opcode(request->opcode);
      add_completion(public->send_cq, &done, pair->arrives + wire_delay);
    }
    if (status != IBV_WC_SUCCESS) {
      acquire(&pair->lock);
      stop(pair);
      release(&pair->lock);
    }
  }
  return 0;
}

int post_receives(struct ibv_qp *public, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
  struct pair *pair = (struct pair *)public;
  acquire(&pair->lock);
  for (; request; request = request->next) {
    if (pair->posted - pair->consumed > pair->mask || (unsigned)request->num_sge > pair->sizes.max_recv_sge) break;
    struct receive *receive = receive_at(pair, pair->posted++);
    receive->id = request->wr_id;
    receive->segment_count = request->num_sge;
    for (int i = 0; i < request->num_sge; i++) receive->segments[i] = request->sg_list[i];
  }
  if (public->state == IBV_QPS_ERR) stop(pair);
  while (pair->early && pair->consumed != pair->posted) {
    struct early_send *send = pair->early;
    pair->early = send->next;
    if (!pair->early) pair->early_end = &pair->early;
    consume_receive(pair, &send->request, send->copy.length);
    free(send);
  }
  release(&pair->lock);
  *refused = request;
  return request ? ENOMEM : 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
  struct ibv_qp_cap sizes = wanted->cap;
  if (wanted->qp_type != IBV_QPT_RC || wanted->srq || sizes.max_inline_data > MAX_INLINE) {
    errno = EINVAL;
    return NULL;
  }
  struct pair *pair = allocate(1, sizeof *pair);
  pair->public.context = domain->context;
  pair->public.qp_context = wanted->qp_context;
  pair->public.pd = domain;
  pair->public.send_cq = wanted->send_cq;
  pair->public.recv_cq = wanted->recv_cq;
  pair->public.qp_type = IBV_QPT_RC;
  pair->sizes = sizes;
  pair->signals_all = wanted->sq_sig_all;
  pair->references = 1;
  pair->mask = power_of_two_above(sizes.max_recv_wr ? sizes.max_recv_wr - 1 : 0) - 1;
  pair->receive_size = sizeof(struct receive) + sizes.max_recv_sge * sizeof(struct ibv_sge);
  pair->receives = allocate(pair->mask + 1, pair->receive_size);
  pair->early_end = &pair->early;
  pthread_mutex_lock(&directory_mutex);
  if (++last_number == MAX_QUEUE_PAIRS) abort();
  pair->public.qp_num = last_number;
  directory[last_number] = pair;
  pthread_mutex_unlock(&directory_mutex);
  return &pair->public;
}

int ibv_modify_qp(struct ibv_qp *public, struct ibv_qp_attr *changes, int mask) {
  struct pair *pair = (struct pair *)public;
  if (mask & IBV_QP_RNR_RETRY) pair->retries_when_not_ready = changes->rnr_retry > 0;
  if (mask & IBV_QP_DEST_QPN && !pair->peer) {
    pthread_mutex_lock(&directory_mutex);
    pair->peer = directory[changes->dest_qp_num % MAX_QUEUE_PAIRS];
    if (pair->peer) pair->peer->references++;
    pthread_mutex_unlock(&directory_mutex);
  }
  if (mask & IBV_QP_STATE) {
    acquire(&pair->lock);
    public->state = changes->qp_state;
    if (public->state == IBV_QPS_ERR) stop(pair);
    release(&pair->lock);
  }
  return 0;
}

int ibv_query_qp(struct ibv_qp *public, struct ibv_qp_attr *now, int mask, struct ibv_qp_init_attr *created) {
  memset(now, 0, sizeof *now);
  memset(created, 0, sizeof *created);
  now->qp_state = now->cur_qp_state = public->state;
  now->cap = created->cap = ((struct pair *)public)->sizes;
  return 0;
}

// Under `directory_mutex`.
static void let_go_of(struct pair *pair) {
  if (!pair || --pair->references > 0) return;
  for (struct early_send *send; (send = pair->early); free(send)) pair->early = send->next;
  free(pair->receives);
  free(pair);
}

int ibv_destroy_qp(struct ibv_qp *public) {
  struct pair *pair = (struct pair *)public;
  acquire(&pair->lock);
  public->state = IBV_QPS_ERR;
  release(&pair->lock);
  pthread_mutex_lock(&directory_mutex);
  directory[public->qp_num] = NULL;
  let_go_of(pair->peer);
  let_go_of(pair);
  pthread_mutex_unlock(&directory_mutex);
  return 0;
}
