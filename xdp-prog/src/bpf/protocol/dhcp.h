// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// The type of a DHCPv4 or DHCPv6 message, as the engine's rules/protocol/dhcp.rs reads it.
#pragma once

#include "../classifier_state.h"

#define DHCP_COOKIE_AT 236
#define DHCP_COOKIE 0x63825363
#define DHCP_PAD 0
#define DHCP_MESSAGE_TYPE 53
#define DHCP_END 255

#define DHCP6_RELAY_FORWARD 12
#define DHCP6_RELAY_REPLY 13
#define DHCP6_RELAY_HEADER 34
#define DHCP6_CLIENT_HEADER 4
#define DHCP6_OPTION_HEADER 4
#define DHCP6_RELAY_MESSAGE 9

static long dhcp_option_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 at = state->at;
	if (!has_bytes(state, at + 3))
		return LOOP_BREAK;
	__u32 code = payload_u8(state, at);
	__u32 len = payload_u8(state, at + 1);
	if (code == DHCP_MESSAGE_TYPE || code == DHCP_END) {
		state->found = code == DHCP_MESSAGE_TYPE && len == 1;
		state->field_value = payload_u8(state, at + 2);
		return LOOP_BREAK;
	}
	state->at += code == DHCP_PAD ? 1 : 2 + len;
	return LOOP_CONTINUE;
}

static __always_inline int is_dhcp6_relay(__u32 type)
{
	return type == DHCP6_RELAY_FORWARD || type == DHCP6_RELAY_REPLY;
}

// Moves to the options of a message, whose type goes into `kind`. The next step finds out whether it was all there.
static __always_inline void open_dhcp6_message(struct classifier_state *state, __u32 start, __u32 end)
{
	state->kind = payload_u8(state, start);
	state->at = start + (is_dhcp6_relay(state->kind) ? DHCP6_RELAY_HEADER : DHCP6_CLIENT_HEADER);
	state->end = end;
}

static long dhcp6_option_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	__u32 at = state->at;
	__u32 start = at + DHCP6_OPTION_HEADER;
	__u32 end = start + payload_be16(state, at + 2);
	if (!has_bytes(state, start) || end > state->end)
		return LOOP_BREAK;
	if (is_dhcp6_relay(state->kind) && payload_be16(state, at) == DHCP6_RELAY_MESSAGE) {
		open_dhcp6_message(state, start, end);
		return has_bytes(state, start + 1) ? LOOP_CONTINUE : LOOP_BREAK;
	}
	state->at = end;
	if (end < state->end)
		return LOOP_CONTINUE;
	state->found = !is_dhcp6_relay(state->kind);
	state->field_value = DHCP_V6 | state->kind;
	return LOOP_BREAK;
}

__noinline int read_dhcp_type(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state || !has_bytes(state, 1))
		return 0;
	state->found = 0;
	if (state->present_fields & 1 << PACKET_FIELD_ADDRESS6_HIGH) {
		open_dhcp6_message(state, 0, state->payload_len);
		WALK(state, MAX_ELEMENTS, dhcp6_option_step);
	} else if (has_bytes(state, DHCP_COOKIE_AT + 4) && payload_be64(state, DHCP_COOKIE_AT) >> 32 == DHCP_COOKIE) {
		state->at = DHCP_COOKIE_AT + 4;
		WALK(state, MAX_ELEMENTS, dhcp_option_step);
	}
	return state->found;
}
