// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// A syslog message's severity, as the engine's rules/protocol/syslog.rs reads it.
#pragma once

#include "../classifier_state.h"

#define SYSLOG_NOTICE 5
#define SYSLOG_MAX_PRI 191
#define BYTE_ORDER_MARK 0xefbbbf

static long syslog_blank_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	if (payload_u8(state, state->at) != ' ')
		return LOOP_BREAK;
	state->at++;
	return LOOP_CONTINUE;
}

__noinline int read_syslog_severity(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	state->field_value = SYSLOG_NOTICE;
	if (!has_bytes(state, 3))
		return 1;
	state->at = payload_be64(state, 0) >> 40 == BYTE_ORDER_MARK ? 3 : 0;
	if (payload_u8(state, state->at) == ' ')
		WALK(state, MAX_BLANKS, syslog_blank_step);
	__u32 at = state->at;
	if (!has_bytes(state, at + 1) || payload_u8(state, at) != '<')
		return 1;
	__u32 pri = 0;
	for (__u32 digits = 0; digits <= 3 && has_bytes(state, at + digits + 2); digits++) {
		__u8 byte = payload_u8(state, at + digits + 1);
		if (byte == '>' && digits && pri <= SYSLOG_MAX_PRI)
			state->field_value = pri % 8;
		if (byte < '0' || byte > '9')
			break;
		pri = pri * 10 + byte - '0';
	}
	return 1;
}
