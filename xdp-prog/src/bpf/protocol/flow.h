// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Whether a NetFlow v9 or IPFIX message has a template, as the engine's rules/protocol/flow.rs finds out.
#pragma once

#include "../classifier_state.h"

#define NETFLOW_VERSION 9
#define NETFLOW_HEADER 20
#define NETFLOW_TEMPLATE_SET 0
#define IPFIX_VERSION 10
#define IPFIX_HEADER 16
#define IPFIX_TEMPLATE_SET 2
#define FLOW_SET_HEADER 4

// `kind` is the id of a template set. The next id is that of an options template set.
static long flow_set_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 at = state->at;
	__u32 len = payload_be16(state, at + 2);
	if (!has_bytes(state, at + FLOW_SET_HEADER) || len < FLOW_SET_HEADER || at + len > state->payload_len)
		return LOOP_BREAK;
	state->at += len;
	state->field_value = (payload_be16(state, at) & ~1) == state->kind;
	return state->field_value ? LOOP_BREAK : LOOP_CONTINUE;
}

__noinline int read_flow_template(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	state->field_value = 0;
	__u32 version = has_bytes(state, IPFIX_HEADER) ? payload_be16(state, 0) : 0;
	if (version != NETFLOW_VERSION && (version != IPFIX_VERSION || payload_be16(state, 2) != state->payload_len))
		return 1;
	state->at = version == NETFLOW_VERSION ? NETFLOW_HEADER : IPFIX_HEADER;
	state->kind = version == NETFLOW_VERSION ? NETFLOW_TEMPLATE_SET : IPFIX_TEMPLATE_SET;
	WALK(state, MAX_ELEMENTS, flow_set_step);
	return 1;
}
