/* A stand-in for the driver's libnvidia-ml, for the real pynvml to load.
 *
 * FAKE_CARDS lists cards, split by ";", as name,uuid,bus,total,used[,pid:used...] in MiB. A total of 0
 * is a card that gives no memory figures, a process's 0 is "not available" as on Windows, and a UUID
 * that starts with MIG- is an instance of the card before it. With no cards, the driver is not loaded.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9 };
enum { RESERVE = 3 }; /* The MiB of each card that the driver keeps. */
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned version; bytes total, reserved, unused, used; } Memory;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, sub_id; char bus_id[32]; } Pci;
typedef struct { char name[64], uuid[64]; unsigned bus, count; bytes total, used; Process processes[4]; } Card;

static Card cards[8];
static unsigned count;

static int is_instance(const Card* card) { return card < cards + count && !strncmp(card->uuid, "MIG-", 4); }

int nvmlInitWithFlags(unsigned flags) {
  const char* at = getenv("FAKE_CARDS");
  int read;
  for (count = 0; at && *at; count++, at += *at == ';') {
    Card* c = &cards[count];
    sscanf(at, "%63[^,],%63[^,],%u,%llu,%llu%n", c->name, c->uuid, &c->bus, &c->total, &c->used, &read);
    for (at += read, c->count = 0; *at == ','; at += read) {
      Process* p = &c->processes[c->count++];
      sscanf(at, ",%u:%llu%n", &p->pid, &p->used, &read);
      p->used = p->used ? p->used << 20 : -1ULL;
    }
  }
  return count ? OK : NO_DRIVER;
}

const char* nvmlErrorString(int code) { return "error"; }

int nvmlDeviceGetCount_v2(unsigned* n) {
  *n = 0;
  for (unsigned i = 0; i < count; i++) *n += !is_instance(&cards[i]);
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** card) {
  for (*card = cards; *card < cards + count; ++*card)
    if (!is_instance(*card) && !index--) return OK;
  return NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Card** card) {
  for (*card = cards; *card < cards + count; ++*card)
    if (!strcmp((*card)->uuid, uuid)) return OK;
  return NOT_FOUND;
}

int nvmlDeviceGetName(Card* card, char* text, unsigned size) { return strcpy(text, card->name), OK; }
int nvmlDeviceGetUUID(Card* card, char* text, unsigned size) { return strcpy(text, card->uuid), OK; }
int nvmlDeviceGetPciInfo_v3(Card* card, Pci* pci) { return *pci = (Pci){.bus = card->bus}, OK; }
int nvmlDeviceGetMaxMigDeviceCount(Card* card, unsigned* n) { return *n = 7, OK; }

int nvmlDeviceGetMigMode(Card* card, unsigned* now, unsigned* pending) {
  *now = *pending = 1;
  return is_instance(card + 1) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Card* card, unsigned index, Card** instance) {
  for (*instance = card + 1; is_instance(*instance); ++*instance)
    if (!index--) return OK;
  return NOT_FOUND;
}

/* Version 1 counts the driver's reserve as used. */
int nvmlDeviceGetMemoryInfo(Card* card, bytes* memory) {
  bytes used = card->used + RESERVE;
  memory[0] = card->total << 20, memory[1] = (card->total - used) << 20, memory[2] = used << 20;
  return card->total ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(Card* card, Memory* memory) {
  bytes unused = card->total - card->used - RESERVE;
  *memory = (Memory){memory->version, card->total << 20, RESERVE << 20, unused << 20, card->used << 20};
  return card->total ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* n, Process* processes) {
  unsigned room = *n;
  *n = card->count;
  if (room < card->count) return TOO_SMALL;
  if (card->count) memcpy(processes, card->processes, card->count * sizeof(Process));
  return OK;
}
