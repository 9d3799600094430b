// SPDX-License-Identifier: MIT OR Apache-2.0 OR GPL-2.0-only
// Finds a message's priority in the rule table, as the engine's rules/table.rs does.
// The table's layout is defined in the engine's rules/layout.rs.
#pragma once

#include "classifier_state.h"
#include "fields.h"
#include "parse.h"
#include "protocol/radius.h"
#include "protocol/sip.h"
#include "search.h"

// More than the steps that the rule compiler allows a frame.
#define MAX_CHECK_STEPS (4 * XDP_STEP_BUDGET)
#define UNDECIDED (-1)

// Item `index` of the array that starts at `first_cell`.
static __always_inline void *table_item(void *table, __u32 first_cell, __u32 index, __u32 size)
{
	__u32 per_cell = (__u64)CELL_SIZE / size;
	void *cell = array_get(table, first_cell + index / per_cell);
	return cell ? cell + index % per_cell * size : NULL;
}

// Runs `check`, whose patterns are loaded. It is global so that the verifier checks its loops once.
__noinline int run_search(void)
{
	struct classifier_state *state = array_get(&scratches, 0);
	if (!state)
		return 0;
	if (state->check.field.kind == PACKET_FIELD_CONTAINS)
		return payload_contains(state, &state->check);
	return state->check.field.kind == PACKET_FIELD_SIP_HEADER ? has_sip_header(state) : has_radius_attribute(state);
}

static __always_inline int check_passes(struct loop_context *context, struct classifier_state *state,
					const struct FieldCheck *check)
{
	const struct MaskedField *field = &check->field;
	if (field->kind < PACKET_FIELD_CONTAINS)
		return read_field(field) && (state->field_value & field->mask) - check->low <= check->high - check->low;
	state->check = *check;
	if (field->kind != PACKET_FIELD_RADIUS_NUMBER && !load_pattern(context, &state->pattern, check->low))
		return 0;
	if (field->kind == PACKET_FIELD_SIP_HEADER && !load_pattern(context, &state->sip.name, check->high))
		return 0;
	return run_search();
}

// Notes that `rule` may or may not match, if the last check needed bytes that are not here.
static __always_inline void note_if_undecided(struct classifier_state *state, __u32 rule)
{
	if (state->needs_more && rule < state->undecided_rule)
		state->undecided_rule = rule;
	state->needs_more = 0;
}

// Runs one check of the present candidate rule, or the first of the next one.
static long check_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	if (state->next_check == state->checks_end) {
		__u16 *number =
			table_item(context->table, state->offsets.candidates, state->next_candidate++, sizeof *number);
		if (!number || *number >= state->best_rule)
			return LOOP_BREAK;
		struct CompiledRule *rule = table_item(context->table, state->offsets.rules, *number, sizeof *rule);
		if (!rule)
			return LOOP_BREAK;
		state->rule = *number;
		state->next_check = rule->first_check;
		state->checks_end = rule->first_check + rule->check_count;
	}
	struct FieldCheck *check = array_get(context->table, state->offsets.checks + state->next_check);
	if (!check)
		return LOOP_BREAK;
	int passed = check_passes(context, state, check);
	note_if_undecided(state, state->rule);
	// A plain check that fails rules the candidate out. So does the last check of a negated condition that passes.
	if (check->field.negated_checks == (passed ? 1 : 0)) {
		state->next_check = state->checks_end;
		return LOOP_CONTINUE;
	}
	state->next_check += passed ? 1 : check->field.negated_checks;
	if (state->next_check != state->checks_end)
		return LOOP_CONTINUE;
	state->best_rule = state->rule;
	return LOOP_BREAK;
}

// Folds one more field into the look-up key.
static long key_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	struct MaskedField *field =
		table_item(context->table, state->offsets.key_fields, state->next_key_field++, sizeof *field);
	if (!field || !read_field(field)) {
		state->key_field_missing = 1;
		return LOOP_BREAK;
	}
	__u64 mixed = state->key * HASH_MULTIPLIER;
	__u64 rotated = mixed << KEY_ROTATION | mixed >> (64 - KEY_ROTATION);
	state->key = rotated ^ (state->field_value & field->mask);
	return LOOP_CONTINUE;
}

// Maps a hash to a number below `count`, without a division.
static __always_inline __u32 hash_to_index(__u64 hash, __u32 count)
{
	return (hash >> 32) * count >> 32;
}

// Looks the message up in one subtable, and checks the candidates that its slot names.
static long subtable_step(__u32 step, struct loop_context *context)
{
	struct classifier_state *state = context->state;
	struct Subtable *subtable = array_get(context->table, state->offsets.subtables + step);
	if (!subtable || subtable->first_rule >= state->best_rule)
		return LOOP_BREAK;
	state->next_key_field = subtable->first_key_field;
	state->key_field_missing = 0;
	state->key = 0;
	bpf_loop(subtable->key_field_count, key_step, context, 0);
	note_if_undecided(state, subtable->first_rule);
	if (state->key_field_missing)
		return LOOP_CONTINUE;

	// The same steps as in the engine's rules/perfect_hash.rs.
	const struct PerfectHash *perfect = &subtable->hash;
	__u64 hash = (state->key ^ state->key >> 32) * perfect->seed;
	__u16 *displacement = table_item(context->table, state->offsets.displacements,
					 perfect->first_bucket + hash_to_index(hash, perfect->bucket_count),
					 sizeof *displacement);
	if (!displacement)
		return LOOP_BREAK;
	__u64 displaced = (hash ^ *displacement * HASH_MULTIPLIER) * HASH_MULTIPLIER;
	__u32 index = hash_to_index(displaced, perfect->slot_count);
	struct HashSlot *slot =
		table_item(context->table, state->offsets.slots, perfect->first_slot + index, sizeof *slot);
	if (!slot || slot->key != state->key)
		return LOOP_CONTINUE;

	if (slot->matched_rule < state->best_rule)
		state->best_rule = slot->matched_rule;
	state->next_candidate = slot->candidate_list;
	state->checks_end = 0;
	state->next_check = 0;
	if (slot->candidate_list != NO_CANDIDATES)
		bpf_loop(MAX_CHECK_STEPS, check_step, context, 0);
	return LOOP_CONTINUE;
}

// Whose rules a message is ranked by, and what is done with its hit.
struct ranking {
	__u8 backend;
	__u8 transmit;
	// With this priority or a later one the message will be dropped, so its hit is counted in `worker`'s row.
	__u8 first_shed;
	__u8 worker;
};

// The message's priority, PRIORITY_DROP or UNDECIDED.
// It is global so that the verifier checks it once, not on every path that leads here.
__noinline int classify(struct xdp_md *ctx, const struct packet *packet, const struct ranking *ranking)
{
	// Looked up once, so that one table judges the whole message.
	struct loop_context context = { .table = array_get(&tables, 0), .state = array_get(&scratches, 0) };
	struct classifier_state *state = context.state;
	if (!packet || !ranking || !context.table || !state)
		return UNDECIDED;
	struct TableOffsets *offsets = array_get(context.table, ranking->backend * CELLS_PER_BACKEND + OFFSETS_CELL);
	struct TableCounts *counts = array_get(context.table, ranking->backend * CELLS_PER_BACKEND + COUNTS_CELL);
	state->loaded_len = packet->present_len < MAX_MESSAGE ? packet->present_len : MAX_MESSAGE;
	// Written so that the verifier sees the lower bound too.
	__u64 last_byte = state->loaded_len - 1;
	barrier_var(last_byte);
	if (!offsets || !counts)
		return UNDECIDED;
	if (last_byte < MAX_MESSAGE && bpf_xdp_load_bytes(ctx, packet->payload_offset, state->payload, last_byte + 1))
		return UNDECIDED;

	store_header_fields(state, packet, ranking->transmit);
	state->payload_len = packet->payload_len;
	state->offsets = *offsets;
	state->best_rule = counts->xdp_rules;
	state->undecided_rule = NO_RULE;
	state->sip.are_known = 0;
	bpf_loop(counts->subtables, subtable_step, &context, 0);

	struct CompiledRule *rule = table_item(context.table, offsets->rules, state->best_rule, sizeof *rule);
	if (!rule || state->undecided_rule <= state->best_rule)
		return UNDECIDED;
	// A rule that only the workers know might match.
	if (state->best_rule == counts->xdp_rules && state->best_rule < counts->rules)
		return UNDECIDED;
	// A reply that no rule matches goes first.
	__u32 priority = ranking->transmit && state->best_rule == counts->rules ? 0 : rule->priority;
	__u32 row_start = ranking->worker * counts->hits_per_row + counts->first_hit;
	__u64 *hits = table_item(context.table, counts->hits_cell, row_start + state->best_rule, sizeof *hits);
	if (hits && priority >= ranking->first_shed)
		__sync_fetch_and_add(hits, 1);
	return priority;
}
