// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Walks the rule table, whose layout and meaning are in the engine's rules/table.rs.
//
// The walk's state lives in a map and its loops are bpf_loop calls, so the verifier checks each body once, whatever
// the table holds.
#pragma once

#include "parse.h"

#define SCRAMBLE 0x9e3779b97f4a7c15ull
#define ONES 0x0101010101010101ull
// More than the steps that the compiler allows a frame.
#define MAX_STEPS 4096
#define UNDECIDED (-1)

enum field { PORT, DSCP, VLAN, DIRECTION, ADDRESS4, ADDRESS6_HIGH, ADDRESS6_LOW, PAYLOAD, DECIMAL, CONTAINS };

struct cell { __u64 words[4]; };
struct parts { __u32 words, pilots, slots, candidates, entries, tests, needles, hits; };
struct counts { __u32 rules, xdp_rules, shapes; };
struct word { __u64 mask; __u16 offset, need; __u8 field, negated; };
struct test { struct word word; __u64 low, high; };
struct shape { __u64 seed; __u32 first_pilot, pilots, first_slot, slots, first_word; __u16 words, first_rule; };
struct slot { __u64 key; __u32 unsure, sure; };
struct entry { __u32 first_test; __u16 tests, priority; };
struct needle { __u64 text[8], mask[8]; __u8 probes[2], spare[30]; };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_ARRAY);
		__uint(map_flags, BPF_F_MMAPABLE | BPF_F_INNER_MAP);
		__uint(max_entries, 1);
		__uint(key_size, sizeof(__u32));
		__uint(value_size, sizeof(struct cell));
	});
} tables SEC(".maps");

struct scratch {
	__u64 fields[8];
	// The set of header fields that the frame has.
	__u32 has;
	__u32 len;
	struct parts parts;
	__u32 best;
	// The word being read, and the key so far.
	__u32 word, missing;
	__u64 value, key;
	// The candidate being tested.
	__u32 list, rule, test, end;
	// The search under way.
	__u32 places, found;
	struct needle needle;
	// Longer than any payload, so that a masked offset is all the verifier needs.
	__u8 payload[2048 + 128];
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct scratch);
} scratches SEC(".maps");

struct walk {
	void *table;
	struct scratch *scratch;
};

static __always_inline void *nth(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

// Item `index` of the part that starts at cell `part`.
static __always_inline void *item(void *table, __u32 part, __u32 index, __u32 size)
{
	__u32 each = sizeof(struct cell) / size;
	void *cell = nth(table, part + index / each);
	return cell ? cell + index % each * size : NULL;
}

static __always_inline __u64 eight(struct scratch *s, __u32 at)
{
	return *(__u64 *)(s->payload + (at & 2047));
}

// Leaves a word of the message in `value`, and says whether it exists.
__noinline int read_word(__u32 field, __u32 offset, __u32 need)
{
	struct scratch *s = nth(&scratches, 0);
	if (!s || s->len < need)
		return 0;
	if (field < PAYLOAD) {
		s->value = s->fields[field & 7];
		return s->has >> field & 1;
	}
	if (field == PAYLOAD) {
		s->value = bpf_be64_to_cpu(eight(s, offset));
		return 1;
	}
	s->value = 0;
	for (__u32 digits = 0; digits < 20; digits++) {
		__u8 digit = s->payload[(offset + digits) & 2047] - '0';
		if (offset + digits >= s->len || digit > 9)
			return digits > 0;
		s->value = s->value * 10 + digit;
	}
	return 0;
}

// Whether the needle starts at one of the eight places from `first`.
__noinline int needle_near(__u32 first)
{
	struct scratch *s = nth(&scratches, 0);
	for (__u32 step = 0; s && step < 8 && first + step < s->places; step++) {
		__u64 differs = 0;
		for (int i = 0; i < 8; i++)
			differs |= (eight(s, first + step + 8 * i) & s->needle.mask[i]) ^ s->needle.text[i];
		if (!differs)
			return 1;
	}
	return 0;
}

// Zero in the byte of each place that has the needle's byte `probe`.
static __always_inline __u64 probe(struct scratch *s, __u32 first, __u32 probe)
{
	__u8 *text = (__u8 *)s->needle.text, *mask = (__u8 *)s->needle.mask;
	return (eight(s, first + probe) & mask[probe & 63] * ONES) ^ text[probe & 63] * ONES;
}

static long scan_step(__u32 step, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	__u64 both = probe(s, 8 * step, s->needle.probes[0]) | probe(s, 8 * step, s->needle.probes[1]);
	if (!((both - ONES) & ~both & 0x80 * ONES) || !needle_near(8 * step))
		return 0;
	s->found = 1;
	return 1;
}

static __always_inline int contains(struct walk *walk, const struct test *test)
{
	struct scratch *s = walk->scratch;
	__u32 within = test->word.offset < s->len ? test->word.offset : s->len;
	if (within < test->word.need)
		return 0;
	for (__u32 i = 0; i < 5; i++) {
		struct cell *cell = nth(walk->table, s->parts.needles + 5 * test->low + i);
		if (!cell)
			return 0;
		((struct cell *)&s->needle)[i] = *cell;
	}
	s->places = within - test->word.need + 1;
	s->found = 0;
	struct walk inner = *walk;
	bpf_loop((s->places + 7) / 8, scan_step, &inner, 0);
	return s->found;
}

// Takes up the next candidate, or runs one test of the present one.
static long candidate_step(__u32 step, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	if (s->test == s->end) {
		__u16 *rule = item(walk->table, s->parts.candidates, s->list++, sizeof *rule);
		if (!rule || *rule >= s->best)
			return 1;
		struct entry *entry = item(walk->table, s->parts.entries, *rule, sizeof *entry);
		if (!entry)
			return 1;
		s->rule = *rule;
		s->test = entry->first_test;
		s->end = entry->first_test + entry->tests;
	}
	struct test *test = nth(walk->table, s->parts.tests + s->test);
	if (!test)
		return 1;
	int passed;
	if (test->word.field == CONTAINS)
		passed = contains(walk, test);
	else
		passed = read_word(test->word.field, test->word.offset, test->word.need) &&
			 (s->value & test->word.mask) - test->low <= test->high - test->low;
	if (test->word.negated == (passed ? 1 : 0)) {
		s->test = s->end;
		return 0;
	}
	s->test += passed ? 1 : test->word.negated;
	if (s->test != s->end)
		return 0;
	s->best = s->rule;
	return 1;
}

static long word_step(__u32 step, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct word *word = item(walk->table, s->parts.words, s->word++, sizeof *word);
	if (!word || !read_word(word->field, word->offset, word->need)) {
		s->missing = 1;
		return 1;
	}
	__u64 key = s->key * SCRAMBLE;
	s->key = (key << 29 | key >> 35) ^ (s->value & word->mask);
	return 0;
}

static __always_inline __u32 scale(__u64 hash, __u32 to)
{
	return (hash >> 32) * to >> 32;
}

static long shape_step(__u32 step, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct shape *shape = nth(walk->table, 2 + step);
	if (!shape || shape->first_rule >= s->best)
		return 1;
	struct walk inner = *walk;
	s->word = shape->first_word;
	s->key = s->missing = 0;
	bpf_loop(shape->words, word_step, &inner, 0);
	if (s->missing)
		return 0;

	__u64 hash = (s->key ^ s->key >> 32) * shape->seed;
	__u16 *pilot = item(walk->table, s->parts.pilots, shape->first_pilot + scale(hash, shape->pilots), sizeof *pilot);
	if (!pilot)
		return 1;
	__u32 place = scale((hash ^ *pilot * SCRAMBLE) * SCRAMBLE, shape->slots);
	struct slot *slot = item(walk->table, s->parts.slots, shape->first_slot + place, sizeof *slot);
	if (!slot || slot->key != s->key)
		return 0;
	if (slot->sure < s->best)
		s->best = slot->sure;
	s->list = slot->unsure;
	s->test = s->end = 0;
	if (slot->unsure)
		bpf_loop(MAX_STEPS, candidate_step, &inner, 0);
	return 0;
}

// The message's priority, or UNDECIDED. If it is `first_shed` or beyond, the rule's hit is counted in `worker`'s row.
// It is global so that the verifier checks it once, not on every path that leads here.
__noinline int classify(struct xdp_md *ctx, const struct packet *packet, __u32 transmit, __u32 first_shed, __u32 worker)
{
	// Looked up once, so that one table judges the whole message.
	struct walk walk = { nth(&tables, 0), nth(&scratches, 0) };
	struct scratch *s = walk.scratch;
	if (!packet || !walk.table || !s)
		return UNDECIDED;
	struct parts *parts = nth(walk.table, 0);
	struct counts *counts = nth(walk.table, 1);
	// Written so that the verifier sees the lower bound too.
	__u64 last = packet->payload_len - 1;
	barrier_var(last);
	if (!parts || !counts || (last < MAX_MESSAGE && bpf_xdp_load_bytes(ctx, packet->payload, s->payload, last + 1)))
		return UNDECIDED;

	struct address terminal = *(transmit ? &packet->destination : &packet->source);
	s->fields[PORT] = transmit ? packet->source_port : packet->destination_port;
	s->fields[DSCP] = packet->dscp;
	s->fields[VLAN] = packet->vlan;
	s->fields[DIRECTION] = transmit;
	s->fields[ADDRESS4] = bpf_ntohl(terminal.words[0]);
	s->fields[ADDRESS6_HIGH] = (__u64)bpf_ntohl(terminal.words[0]) << 32 | bpf_ntohl(terminal.words[1]);
	s->fields[ADDRESS6_LOW] = (__u64)bpf_ntohl(terminal.words[2]) << 32 | bpf_ntohl(terminal.words[3]);
	s->has = 1 << PORT | 1 << DSCP | 1 << DIRECTION | (packet->tags > 0) << VLAN |
		 (terminal.v6 ? 1 << ADDRESS6_HIGH | 1 << ADDRESS6_LOW : 1 << ADDRESS4);
	s->len = packet->payload_len;
	s->parts = *parts;
	s->best = counts->xdp_rules;
	bpf_loop(counts->shapes, shape_step, &walk, 0);

	struct entry *entry = item(walk.table, parts->entries, s->best, sizeof *entry);
	if (!entry || (s->best == counts->xdp_rules && s->best < counts->rules))
		return UNDECIDED;
	__u32 priority = transmit && s->best == counts->rules ? 0 : entry->priority;
	__u64 *hits = item(walk.table, parts->hits, worker * (counts->rules + 1) + s->best, sizeof *hits);
	if (hits && priority >= first_shed)
		__sync_fetch_and_add(hits, 1);
	return priority;
}
