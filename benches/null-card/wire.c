// The wire, if NULL_CARD_WIRE asks for one: when bytes arrive, and which of them have to be copied.
#include "card.h"

#include <stdio.h>
#include <time.h>

// Of a marked run of at least SHORTEST_MARKED bytes, only END bytes are copied at each end.
enum { SHORTEST_MARKED = 1024, END = 64 };
static const uint64_t MARK = 0xa5a5a5a5a5a5a5a5;

bool has_wire;
uint64_t wire_delay;
int card_count = 1;

// Each card's link, which all of its queue pairs share.
static struct {
  double nanoseconds_per_byte;
  struct {
    struct spinlock lock;
    double busy_until;
  } directions[2];
} links[MAX_CARDS];

__attribute__((constructor)) static void read_setting(void) {
  char *setting = getenv("NULL_CARD_WIRE"), *end;
  if (!setting) return;
  double rate = strtod(setting, &end);
  for (; rate > 0 && *end == '/' && card_count < MAX_CARDS; rate = strtod(end + 1, &end)) {
    links[card_count++ - 1].nanoseconds_per_byte = 8 / rate;
  }
  long delay = *end == ',' ? strtol(end + 1, &end, 10) : -1;
  if (!(rate > 0) || delay < 0 || *end) {
    fprintf(stderr, "null card: NULL_CARD_WIRE takes Gb/s and nanoseconds, as in 400,2500 or 100/100,2500, and not '%s'\n",
            setting);
    exit(2);
  }
  has_wire = true, wire_delay = delay, links[card_count - 1].nanoseconds_per_byte = 8 / rate;
}

uint64_t wire_clock(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

uint64_t wire_carry(const struct ibv_device *card, bool is_outward, uint32_t length) {
  __auto_type link = &links[card - cards];
  __auto_type direction = &link->directions[is_outward];
  acquire(&direction->lock);
  double leaves = wire_clock();
  if (leaves < direction->busy_until) leaves = direction->busy_until;
  uint64_t has_left = direction->busy_until = leaves + length * link->nanoseconds_per_byte;
  release(&direction->lock);
  return has_left + wire_delay;
}

void wire_copy(char *to, const char *from, uint32_t length) {
  if (length >= SHORTEST_MARKED && memcmp(from, &MARK, sizeof MARK) == 0) {
    memcpy(to, from, END);
    memcpy(to + length - END, from + length - END, END);
  } else {
    memcpy(to, from, length);
  }
}
