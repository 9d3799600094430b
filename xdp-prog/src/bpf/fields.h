// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Reads the fields of a message that rules look at, as the engine's rules/fields.rs does.
#pragma once

#include "classifier_state.h"
#include "parse.h"
#include "protocol/dhcp.h"
#include "protocol/dns.h"
#include "protocol/flow.h"
#include "protocol/sip.h"
#include "protocol/snmp.h"
#include "protocol/syslog.h"

static __always_inline void store_header_fields(struct classifier_state *state, const struct packet *packet,
						__u32 transmit)
{
	struct IpPrefix terminal = *(transmit ? &packet->destination : &packet->source);
	__u32 *address = terminal.address;
	state->header_fields[PACKET_FIELD_PORT] = transmit ? packet->source_port : packet->destination_port;
	state->header_fields[PACKET_FIELD_DSCP] = packet->dscp;
	state->header_fields[PACKET_FIELD_VLAN] = packet->vlan;
	state->header_fields[PACKET_FIELD_DIRECTION] = transmit;
	state->header_fields[PACKET_FIELD_ADDRESS4] = bpf_ntohl(address[0]);
	state->header_fields[PACKET_FIELD_ADDRESS6_HIGH] = (__u64)bpf_ntohl(address[0]) << 32 | bpf_ntohl(address[1]);
	state->header_fields[PACKET_FIELD_ADDRESS6_LOW] = (__u64)bpf_ntohl(address[2]) << 32 | bpf_ntohl(address[3]);

	__u32 always = 1 << PACKET_FIELD_PORT | 1 << PACKET_FIELD_DSCP | 1 << PACKET_FIELD_DIRECTION;
	__u32 vlan = (packet->tags > 0) << PACKET_FIELD_VLAN;
	__u32 ipv4 = 1 << PACKET_FIELD_ADDRESS4;
	__u32 ipv6 = 1 << PACKET_FIELD_ADDRESS6_HIGH | 1 << PACKET_FIELD_ADDRESS6_LOW;
	state->present_fields = always | vlan | (terminal.is_v6 ? ipv6 : ipv4);
}

// For a field that has a fixed place.
__noinline int read_plain_field(__u32 field, __u32 offset, __u32 min_payload_len)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state || state->payload_len < min_payload_len)
		return 0;
	if (state->loaded_len < min_payload_len) {
		state->needs_more = 1;
		return 0;
	}
	if (field < PACKET_FIELD_PAYLOAD) {
		state->field_value = state->header_fields[field & (HEADER_FIELD_SLOTS - 1)];
		return state->present_fields >> field & 1;
	}
	if (field == PACKET_FIELD_PAYLOAD) {
		state->field_value = payload_be64(state, offset);
		return 1;
	}
	// What is left is PACKET_FIELD_DECIMAL.
	state->field_value = 0;
	for (__u32 digits = 0; digits < MAX_DECIMAL_DIGITS + 1; digits++) {
		__u8 digit = payload_u8(state, offset + digits) - '0';
		if (offset + digits >= state->loaded_len) {
			state->needs_more = state->loaded_len < state->payload_len;
			return digits > 0;
		}
		if (digit > 9)
			return digits > 0;
		state->field_value = state->field_value * 10 + digit;
	}
	return 0;
}

// Leaves a field of the message in `field_value`, and says whether the message has it.
static __always_inline int read_field(const struct MaskedField *field)
{
	__u32 kind = field->kind;
	if (kind <= PACKET_FIELD_DECIMAL)
		return read_plain_field(kind, field->offset, field->min_payload_len);
	switch (kind) {
	case PACKET_FIELD_SYSLOG_SEVERITY:
		return read_syslog_severity();
	case PACKET_FIELD_SIP_USER:
		return read_sip_user();
	case PACKET_FIELD_SNMP:
		return read_snmp();
	case PACKET_FIELD_DHCP:
		return read_dhcp_type();
	case PACKET_FIELD_FLOW_TEMPLATE:
		return read_flow_template();
	default:
		return read_dns_question(kind, field->offset);
	}
}
