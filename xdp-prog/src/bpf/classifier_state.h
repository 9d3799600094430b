// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// What the classifier remembers while it works on one message.
//
// It lives in a map and the loops are bpf_loop calls, so the verifier checks each body once, whatever the table holds.
// Linux 6.1 allows eight nested calls and 512 bytes of stack for them all, in steps of 32. The SIP checks come close.
#pragma once

#include <bpf/bpf_endian.h>

#include "generated.h"
#include "maps.h"

// A power of two, so that a mask bounds an index.
#define HEADER_FIELD_SLOTS 8
_Static_assert(PACKET_FIELD_PAYLOAD <= HEADER_FIELD_SLOTS, "every header field needs a slot");

// The buffer is longer than any payload, so that a masked offset is all the verifier needs.
#define PAYLOAD_OFFSET_MASK (FRAME_SIZE - 1)
#define PAYLOAD_BUFFER_LEN (FRAME_SIZE + 128)
_Static_assert((FRAME_SIZE & PAYLOAD_OFFSET_MASK) == 0, "the mask needs a power of two");

// The lines before a SIP message's body. They are found once, for all the checks of it.
struct sip_lines {
	__u32 are_known;
	// More may lie in the part of the payload that is not here.
	__u32 may_go_on;
	__u32 count;
	// Where each one's line feed is.
	__u16 ends[MAX_ELEMENTS];
	// The name of the header that is wanted.
	struct SearchPattern name __attribute__((aligned(8)));
};

struct classifier_state {
	// The message. Its header fields are indexed by PacketField, and so are the bits that say which it has.
	__u64 header_fields[HEADER_FIELD_SLOTS];
	__u32 present_fields;
	__u32 payload_len;
	// How much of the payload is in `payload`. A check that needs more cannot be decided.
	__u32 loaded_len;
	__u32 needs_more;
	// The first rule whose outcome depends on such a check.
	__u32 undecided_rule;

	struct TableOffsets offsets;
	// The first rule that is known to match.
	__u32 best_rule;

	// The look-up key that is being built.
	__u32 next_key_field;
	__u32 key_field_missing;
	__u64 field_value;
	__u64 key;

	// The candidate rule that is being checked.
	__u32 next_candidate;
	__u32 rule;
	__u32 next_check;
	__u32 checks_end;

	// The text search that is under way.
	__u32 search_start;
	// Beyond the last position at which the text may start.
	__u32 search_end;
	__u32 search_found;
	struct SearchPattern pattern __attribute__((aligned(8)));

	// The walk through a protocol's elements that is under way: where the next one is, and where they end.
	__u32 at;
	__u32 end;
	__u32 found;
	// What else the walk must remember. Each protocol says what.
	__u32 kind;
	__u32 count;
	// The check that a search through headers or attributes is for.
	struct FieldCheck check;

	struct sip_lines sip;

	__u8 payload[PAYLOAD_BUFFER_LEN];
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct classifier_state);
} scratches SEC(".maps");

// What a bpf_loop callback returns.
enum { LOOP_CONTINUE, LOOP_BREAK };

// The argument of every bpf_loop callback.
struct loop_context {
	void *table;
	struct classifier_state *state;
};

// Eight bytes of the payload, as they lie in memory.
static __always_inline __u64 payload_u64(struct classifier_state *state, __u32 offset)
{
	return *(__u64 *)(state->payload + (offset & PAYLOAD_OFFSET_MASK));
}

static __always_inline __u8 payload_u8(struct classifier_state *state, __u32 offset)
{
	return state->payload[offset & PAYLOAD_OFFSET_MASK];
}

static __always_inline __u64 payload_be64(struct classifier_state *state, __u32 offset)
{
	return bpf_be64_to_cpu(payload_u64(state, offset));
}

static __always_inline __u64 payload_le64(struct classifier_state *state, __u32 offset)
{
	return __builtin_bswap64(payload_be64(state, offset));
}

static __always_inline __u32 payload_be16(struct classifier_state *state, __u32 offset)
{
	return payload_be64(state, offset) >> 48;
}

// Whether the bytes before `end` can be read. If the payload has them but they are not here, the check is undecided.
static __always_inline int has_bytes(struct classifier_state *state, __u32 end)
{
	if (end <= state->loaded_len)
		return 1;
	state->needs_more |= end <= state->payload_len;
	return 0;
}

// Runs a bpf_loop callback that needs no table.
#define WALK(state, most_steps, step) bpf_loop(most_steps, step, &(struct loop_context){ .state = state }, 0)
