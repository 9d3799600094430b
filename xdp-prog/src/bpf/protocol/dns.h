// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// A DNS message's first question, as the engine's rules/protocol/dns.rs reads it.
#pragma once

#include "name_hash.h"

#define DNS_HEADER 12
#define DNS_QUESTION_COUNT 4
// The name's final zero, the type and the class.
#define DNS_QUESTION_TAIL 5

// Passes one label, and counts it in `count`.
static long dns_label_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	if (state->at > DNS_HEADER + MAX_DNS_NAME || !has_bytes(state, state->at + DNS_QUESTION_TAIL))
		return LOOP_BREAK;
	__u32 len = payload_u8(state, state->at);
	state->found = !len;
	if (!len || len > MAX_DNS_LABEL)
		return LOOP_BREAK;
	state->at += 1 + len;
	state->count++;
	return LOOP_CONTINUE;
}

static __always_inline void pass_dns_labels(struct classifier_state *state, __u32 most)
{
	state->at = DNS_HEADER;
	state->count = 0;
	state->found = 0;
	WALK(state, most, dns_label_step);
}

// The question's type, or a hash of the last `labels` labels of its name.
__noinline int read_dns_question(__u32 field, __u32 labels)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state || !has_bytes(state, DNS_HEADER) || !payload_be16(state, DNS_QUESTION_COUNT))
		return 0;
	pass_dns_labels(state, MAX_DNS_NAME);
	__u32 name_end = state->at;
	if (!state->found || state->count < labels)
		return 0;
	if (field == PACKET_FIELD_DNS_TYPE) {
		state->field_value = payload_be16(state, name_end + 1);
		return 1;
	}
	pass_dns_labels(state, state->count - labels);
	hash_name(state, state->at, name_end, 1);
	return 1;
}
