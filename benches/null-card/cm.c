// The connection manager. Every address is this process, so a port alone finds a listener.
#include "card.h"

#include <dlfcn.h>
#include <ifaddrs.h>

// InfiniBand's reasons for a reject.
enum { NOBODY_LISTENS = 8, REFUSED = 28 };
enum { FIRST_FREE_PORT = 32768, PORTS = 65536 };
// With several cards, the nth has 198.18.n.1, of the range for benchmarks. Any other address is the first card's.
static const uint32_t FIRST_ADDRESS = 0xc6120001;

struct channel {
  struct rdma_event_channel public;
  struct notices events;
};

struct id {
  struct rdma_cm_id public;
  struct id *peer;
  bool accepted;
  // What the peer connected or accepted with.
  uint32_t peer_queue_pair;
  uint8_t retries_when_not_ready;
  atomic_uint unacknowledged;
};

struct event {
  struct rdma_cm_event public;
  struct notice notice;
  uint8_t private_data[256];
};

// Guards the listeners, and each id's peer and channel.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct id *listeners[PORTS];

static struct id *own(struct rdma_cm_id *public) { return (struct id *)public; }

static struct notices *events_of(struct rdma_event_channel *channel) { return &((struct channel *)channel)->events; }

static struct event *event_with(struct notice *notice) {
  return (struct event *)((char *)notice - __builtin_offsetof(struct event, notice));
}

// Ends a function that took the mutex, and returns as librdmacm does.
static int unlock_with(int error) {
  pthread_mutex_unlock(&mutex);
  return error ? fail_with(error) : 0;
}

// Under the mutex.
static struct ibv_context *shared_context(int card) {
  static struct ibv_context *contexts[MAX_CARDS];
  if (!contexts[card]) contexts[card] = ibv_open_device(&cards[card]);
  return contexts[card];
}

static int card_at(const struct sockaddr *address) {
  uint32_t card = (ntohl(((struct sockaddr_in *)address)->sin_addr.s_addr) - FIRST_ADDRESS) >> 8;
  return address->sa_family == AF_INET && card < (unsigned)card_count ? card : 0;
}

int getifaddrs(struct ifaddrs **out) {
  if (card_count == 1) return ((__typeof__(&getifaddrs))dlsym(RTLD_NEXT, "getifaddrs"))(out);
  // One block, as freeifaddrs expects.
  struct {
    struct ifaddrs public;
    struct sockaddr_in address;
  } *list = allocate(card_count, sizeof *list);
  for (int i = 0; i < card_count; i++) {
    list[i].address = (struct sockaddr_in){AF_INET, .sin_addr = {htonl(FIRST_ADDRESS + (i << 8))}};
    list[i].public.ifa_addr = (struct sockaddr *)&list[i].address;
    list[i].public.ifa_name = cards[i].name;
    if (i > 0) list[i - 1].public.ifa_next = &list[i].public;
  }
  *out = &list->public;
  return 0;
}

static struct event *new_event(struct id *id, enum rdma_cm_event_type kind, const struct rdma_conn_param *sent) {
  struct event *event = allocate(1, sizeof *event);
  event->public.id = &id->public;
  event->public.event = kind;
  event->notice.subject = id;
  if (sent) {
    event->public.param.conn = *sent;
    event->public.param.conn.private_data = event->private_data;
    if (sent->private_data_len) memcpy(event->private_data, sent->private_data, sent->private_data_len);
  }
  return event;
}

static void publish(struct event *event) { notices_add(events_of(event->public.id->channel), &event->notice); }

static void tell(struct id *id, enum rdma_cm_event_type kind) { publish(new_event(id, kind, NULL)); }

static void tell_rejected(struct id *id, int reason, const struct rdma_conn_param *sent) {
  struct event *event = new_event(id, RDMA_CM_EVENT_REJECTED, sent);
  event->public.status = reason;
  publish(event);
}

// Returns the peer that it had, if any.
static struct id *part(struct id *id) {
  struct id *peer = id->peer;
  if (peer) id->peer = peer->peer = NULL;
  return peer;
}

struct ibv_context **rdma_get_devices(int *count) {
  struct ibv_context **list = allocate(card_count + 1, sizeof *list);
  if (count) *count = card_count;
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < card_count; i++) list[i] = shared_context(i);
  pthread_mutex_unlock(&mutex);
  return list;
}

void rdma_free_devices(struct ibv_context **list) { free(list); }

struct rdma_event_channel *rdma_create_event_channel(void) {
  struct channel *channel = allocate(1, sizeof *channel);
  if (!notices_open(&channel->events)) {
    free(channel);
    return NULL;
  }
  channel->public.fd = channel->events.fd;
  return &channel->public;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) {
  notices_close(events_of(channel));
  free(channel);
}

static void count_event(struct notice *notice) { ((struct id *)notice->subject)->unacknowledged++; }

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out) {
  struct notice *notice = notices_wait(events_of(channel), count_event);
  if (!notice) return -1;
  *out = &event_with(notice)->public;
  return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event) {
  // A request counts against its listener, so that its own id can be destroyed first.
  own(event->listen_id ? event->listen_id : event->id)->unacknowledged--;
  free(event);
  return 0;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *user_data,
                   enum rdma_port_space space) {
  if (!channel) return fail_with(EOPNOTSUPP);
  *out = allocate(1, sizeof(struct id));
  (*out)->channel = channel;
  (*out)->context = user_data;
  (*out)->ps = space;
  (*out)->qp_type = IBV_QPT_RC;
  (*out)->port_num = 1;
  return 0;
}

int rdma_destroy_id(struct rdma_cm_id *public) {
  struct id *id = own(public);
  pthread_mutex_lock(&mutex);
  struct id **listener = &listeners[ntohs(rdma_get_src_port(public))];
  if (*listener == id) *listener = NULL;
  struct id *peer = part(id);
  if (peer && id->accepted) tell(peer, RDMA_CM_EVENT_DISCONNECTED);
  if (peer && !id->accepted) tell_rejected(peer, REFUSED, NULL);
  pthread_mutex_unlock(&mutex);
  for (struct notice *unread; (unread = notices_withdraw(events_of(public->channel), id));) {
    struct event *event = event_with(unread);
    if (event->public.listen_id) rdma_destroy_id(event->public.id);
    free(event);
  }
  while (id->unacknowledged > 0) sched_yield();
  free(id);
  return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *to) {
  pthread_mutex_lock(&mutex);
  for (struct notice *unread; to != id->channel && (unread = notices_withdraw(events_of(id->channel), id));) {
    notices_add(events_of(to), unread);
  }
  id->channel = to;
  return unlock_with(0);
}

__be16 rdma_get_src_port(struct rdma_cm_id *id) { return id->route.addr.src_sin.sin_port; }

static size_t size_of(const struct sockaddr *address) {
  return address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
}

// Under the mutex. The port is in the same place in both families of address.
static void bind_to(struct rdma_cm_id *id, const struct sockaddr *address, bool keeps_port) {
  static unsigned ports_given;
  id->verbs = shared_context(card_at(address));
  memcpy(&id->route.addr.src_storage, address, size_of(address));
  if (keeps_port && rdma_get_src_port(id) != 0) return;
  unsigned port;
  do {
    port = FIRST_FREE_PORT + ports_given++ % (PORTS - FIRST_FREE_PORT);
  } while (listeners[port]);
  id->route.addr.src_sin.sin_port = htons(port);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address) {
  pthread_mutex_lock(&mutex);
  bind_to(id, address, true);
  return unlock_with(0);
}

int rdma_listen(struct rdma_cm_id *id, int backlog) {
  pthread_mutex_lock(&mutex);
  struct id **listener = &listeners[ntohs(rdma_get_src_port(id))];
  if (*listener) return unlock_with(EADDRINUSE);
  *listener = own(id);
  return unlock_with(0);
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination, int timeout) {
  pthread_mutex_lock(&mutex);
  memcpy(&id->route.addr.dst_storage, destination, size_of(destination));
  if (!id->verbs) bind_to(id, source ? source : destination, source != NULL);
  tell(own(id), RDMA_CM_EVENT_ADDR_RESOLVED);
  return unlock_with(0);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout) {
  pthread_mutex_lock(&mutex);
  tell(own(id), RDMA_CM_EVENT_ROUTE_RESOLVED);
  return unlock_with(0);
}

// The wire loses nothing, and has no priorities or timeouts.
int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t size) { return 0; }
int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event) { return 0; }

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *changes, int *mask) {
  changes->dest_qp_num = own(id)->peer_queue_pair;
  changes->rnr_retry = own(id)->retries_when_not_ready;
  *mask = IBV_QP_STATE | IBV_QP_DEST_QPN | IBV_QP_RNR_RETRY;
  return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
  if (!domain) return fail_with(EOPNOTSUPP);
  id->qp = ibv_create_qp(domain, wanted);
  return id->qp ? 0 : -1;
}

void rdma_destroy_qp(struct rdma_cm_id *id) {
  ibv_destroy_qp(id->qp);
  id->qp = NULL;
}

// librdmacm changes the state only of a queue pair that it made.
static void set_state(struct rdma_cm_id *id, enum ibv_qp_state state) {
  if (!id->qp) return;
  struct ibv_qp_attr changes = {.qp_state = state};
  int mask;
  rdma_init_qp_attr(id, &changes, &mask);
  ibv_modify_qp(id->qp, &changes, mask);
}

// Gives the peer of `from` an event with the parameters of a connect or an accept.
static struct event *introduce(struct id *from, enum rdma_cm_event_type kind, const struct rdma_conn_param *given) {
  struct rdma_conn_param sent = {.rnr_retry_count = 7};
  if (given) sent = *given;
  if (from->public.qp) sent.qp_num = from->public.qp->qp_num;
  from->peer->peer_queue_pair = sent.qp_num;
  from->peer->retries_when_not_ready = sent.rnr_retry_count;
  return new_event(from->peer, kind, &sent);
}

int rdma_connect(struct rdma_cm_id *public, struct rdma_conn_param *given) {
  struct id *client = own(public);
  pthread_mutex_lock(&mutex);
  struct id *listener = listeners[ntohs(public->route.addr.dst_sin.sin_port)];
  if (!listener) {
    tell_rejected(client, NOBODY_LISTENS, NULL);
    return unlock_with(0);
  }
  struct id *server = allocate(1, sizeof *server);
  server->public = listener->public;
  server->public.verbs = shared_context(card_at(&public->route.addr.dst_addr));
  server->public.route.addr.src_storage = public->route.addr.dst_storage;
  server->public.route.addr.dst_storage = public->route.addr.src_storage;
  server->peer = client;
  client->peer = server;
  struct event *request = introduce(client, RDMA_CM_EVENT_CONNECT_REQUEST, given);
  request->public.listen_id = &listener->public;
  request->notice.subject = listener;
  publish(request);
  return unlock_with(0);
}

int rdma_accept(struct rdma_cm_id *public, struct rdma_conn_param *given) {
  pthread_mutex_lock(&mutex);
  struct id *server = own(public), *client = server->peer;
  if (!client) return unlock_with(EINVAL);
  server->accepted = client->accepted = true;
  // A client with a queue pair of its own finishes the handshake with rdma_establish.
  bool is_finished = client->public.qp != NULL;
  struct event *answer =
      introduce(server, is_finished ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, given);
  set_state(public, IBV_QPS_RTS);
  set_state(&client->public, IBV_QPS_RTS);
  publish(answer);
  if (is_finished) tell(server, RDMA_CM_EVENT_ESTABLISHED);
  return unlock_with(0);
}

int rdma_establish(struct rdma_cm_id *id) {
  pthread_mutex_lock(&mutex);
  if (!own(id)->peer) return unlock_with(EINVAL);
  tell(own(id)->peer, RDMA_CM_EVENT_ESTABLISHED);
  return unlock_with(0);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t length) {
  pthread_mutex_lock(&mutex);
  struct id *client = part(own(id));
  if (!client) return unlock_with(EINVAL);
  tell_rejected(client, REFUSED, &(struct rdma_conn_param){.private_data = private_data, .private_data_len = length});
  return unlock_with(0);
}

int rdma_disconnect(struct rdma_cm_id *id) {
  pthread_mutex_lock(&mutex);
  set_state(id, IBV_QPS_ERR);
  struct id *peer = part(own(id));
  if (peer) {
    tell(peer, RDMA_CM_EVENT_DISCONNECTED);
    tell(own(id), RDMA_CM_EVENT_DISCONNECTED);
  }
  return unlock_with(0);
}
