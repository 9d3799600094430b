// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// An SNMP message's PDU and generic trap, as the engine's rules/protocol/snmp.rs reads them.
#pragma once

#include "../classifier_state.h"

#define BER_INTEGER 0x02
#define BER_OCTET_STRING 0x04
#define BER_OID 0x06
#define BER_SEQUENCE 0x30
#define BER_IP_ADDRESS 0x40
#define SNMP_FIRST_PDU 0xa0
#define SNMP_TRAP_V1 0xa4
#define SNMP_INFORM 0xa6
#define SNMP_TRAP_V2 0xa7
#define SNMP_LAST_PDU 0xa8

// 1.3.6.1.6.3.1.1.4.1.0 as its first eight bytes and its last two; and 1.3.6.1.6.3.1.1.5.
#define SNMP_TRAP_OID_START 0x2b06010603010104ull
#define SNMP_TRAP_OID_END 0x0100
#define SNMP_TRAPS 0x2b06010603010105ull
#define SNMP_ENTERPRISE_SPECIFIC 6

// Passes the next value, if it has this tag and is whole. Says where its contents start, or 0.
__noinline int ber_take(__u32 tag)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	__u32 start = state->at + 2;
	if (start > state->end || !has_bytes(state, start) || payload_u8(state, start - 2) != tag)
		return 0;
	__u64 len = payload_u8(state, start - 1);
	if (len >= 0x80) {
		__u32 digits = len - 0x80;
		if (digits < 1 || digits > 4 || !has_bytes(state, start + digits))
			return 0;
		len = payload_be64(state, start) >> (64 - 8 * digits);
		start += digits;
	}
	if (start + len > state->end)
		return 0;
	state->at = start + len;
	return start;
}

static __always_inline int ber_enter(struct classifier_state *state, __u32 tag)
{
	__u32 start = ber_take(tag);
	state->end = state->at;
	state->at = start;
	return start;
}

// The next value, if it is an integer of one byte; or -1.
static __always_inline int ber_small_integer(struct classifier_state *state)
{
	__u32 start = ber_take(BER_INTEGER);
	return start && state->at == start + 1 && has_bytes(state, state->at) ? payload_u8(state, start) : -1;
}

static __always_inline __u64 generic_trap_v1(struct classifier_state *state)
{
	__u32 trap = ber_take(BER_OID) && ber_take(BER_IP_ADDRESS) ? ber_small_integer(state) : -1;
	return trap <= SNMP_ENTERPRISE_SPECIFIC ? trap : SNMP_NO_TRAP;
}

static __always_inline __u64 generic_trap_v2(struct classifier_state *state)
{
	// The request's id, the error and its index. Then the variables, of which the first is the uptime.
	if (!ber_take(BER_INTEGER) || !ber_take(BER_INTEGER) || !ber_take(BER_INTEGER) ||
	    !ber_enter(state, BER_SEQUENCE) || !ber_take(BER_SEQUENCE) || !ber_enter(state, BER_SEQUENCE))
		return SNMP_NO_TRAP;
	__u32 name = ber_take(BER_OID);
	if (!name || state->at != name + 10 || !has_bytes(state, state->at) ||
	    payload_be64(state, name) != SNMP_TRAP_OID_START || payload_be16(state, name + 8) != SNMP_TRAP_OID_END)
		return SNMP_NO_TRAP;
	__u32 value = ber_take(BER_OID);
	if (!value)
		return SNMP_NO_TRAP;
	if (state->at != value + 9 || !has_bytes(state, state->at) || payload_be64(state, value) != SNMP_TRAPS)
		return SNMP_ENTERPRISE_SPECIFIC;
	__u32 trap = payload_u8(state, value + 8) - 1;
	return trap < SNMP_ENTERPRISE_SPECIFIC ? trap : SNMP_ENTERPRISE_SPECIFIC;
}

__noinline int read_snmp(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	state->at = 0;
	state->end = state->payload_len;
	int version = ber_enter(state, BER_SEQUENCE) ? ber_small_integer(state) : -1;
	if (version == 3) {
		// The header and the security parameters, then the scoped PDU's engine id.
		if (!ber_take(BER_SEQUENCE) || !ber_take(BER_OCTET_STRING) || !ber_enter(state, BER_SEQUENCE) ||
		    !ber_take(BER_OCTET_STRING))
			return 0;
	} else if (version != 0 && version != 1) {
		return 0;
	}
	// The community, or the context's name.
	if (!ber_take(BER_OCTET_STRING) || !has_bytes(state, state->at + 1))
		return 0;
	__u32 pdu = payload_u8(state, state->at);
	if (pdu < SNMP_FIRST_PDU || pdu > SNMP_LAST_PDU || !ber_enter(state, pdu))
		return 0;
	__u64 trap = SNMP_NO_TRAP;
	if (pdu == SNMP_TRAP_V1)
		trap = generic_trap_v1(state);
	else if (pdu == SNMP_INFORM || pdu == SNMP_TRAP_V2)
		trap = generic_trap_v2(state);
	state->field_value = trap << SNMP_TRAP_SHIFT | (pdu - SNMP_FIRST_PDU);
	return 1;
}
