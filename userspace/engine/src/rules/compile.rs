//! Turns rules into the table.

use super::keys::{LookupKey, RuleKeys};
use super::layout::{
    CompiledRule, FieldCheck, HashSlot, MAX_DECIMAL_DIGITS, MAX_ELEMENTS, MaskedField, NO_CANDIDATES, NO_RULE,
    PRIORITY_DROP, PacketField, PerfectHash, Subtable, XDP_STEP_BUDGET,
};
use super::protocol::{dns, sip, syslog};
use super::table::Table;
use super::{Action, MAX_RULES, Rule};
use crate::limits::MAX_MESSAGE;
use foldhash::{HashMap, HashMapExt};

/// What a look-up in a subtable costs XDP, beside the steps for each field of the key.
const LOOKUP_STEPS: usize = 3;
/// A key is read in every message, but a check only in those that have the rule's key. So while no more rules than this
/// have a parsed field, it is cheaper to check it.
const FEW_USES: usize = 8;

#[derive(Default)]
struct SubtableBuilder {
    key_fields: Vec<MaskedField>,
    first_rule: u16,
    /// By key.
    slots: HashMap<u64, SlotBuilder>,
    /// The most steps that any of its keys leads to.
    worst_steps: usize,
}

#[derive(Default)]
struct SlotBuilder {
    candidates: Vec<u16>,
    matched_rule: Option<u16>,
    /// What it costs XDP to check all the candidates.
    steps: usize,
}

impl Table {
    /// Compiles rules that keep to the limits in [`rules`](crate::rules).
    pub fn new(rules: &[Rule], default_priority: usize) -> Self {
        assert!(rules.len() <= MAX_RULES);
        // It starts with the empty list.
        let mut table = Self { candidates: vec![NO_RULE], ..Self::default() };
        let mut subtables = Vec::<SubtableBuilder>::new();
        let mut subtable_by_fields = HashMap::new();
        // A few rules can afford a slot for every value of a byte; thousands cannot.
        let max_blocks = (65_536 / rules.len().max(1)).clamp(17, 256) as u64;
        let mut xdp_steps = 0;
        let lower = |rule: &Rule| rule.conditions.iter().map(|it| it.lower(&mut table.patterns)).collect();
        let all_lowered: Vec<Vec<Vec<FieldCheck>>> = rules.iter().map(lower).collect();
        let mut uses = HashMap::<PacketField, usize>::new();
        for check in all_lowered.iter().flatten().flatten() {
            *uses.entry(check.field.kind).or_default() += 1;
        }
        for ((number, rule), lowered) in (0..).zip(rules).zip(&all_lowered) {
            let has_cheap_key = lowered.iter().flatten().any(is_cheap_key);
            let is_left_to_check = |kind: PacketField| kind.is_parsed() && has_cheap_key && uses[&kind] <= FEW_USES;
            let can_be_key = |kind: PacketField| !kind.is_searched() && !is_left_to_check(kind);
            let condition_keys = rule.conditions.iter().map(|condition| &condition.key);
            let RuleKeys { fields, keys, open_checks } =
                RuleKeys::new(condition_keys.zip(lowered.iter().map(Vec::as_slice)), max_blocks, can_be_key);
            table.reach = lowered.iter().flatten().map(reach_of).fold(table.reach, usize::max);
            let rule_steps = 1 + open_checks.iter().map(|check| xdp_steps_of(&check.field)).sum::<usize>();
            table.add_rule(open_checks, rule.action);

            let at = *subtable_by_fields.entry(fields).or_insert_with_key(|fields| {
                xdp_steps += LOOKUP_STEPS + fields.iter().map(xdp_steps_of).sum::<usize>();
                subtables.push(SubtableBuilder {
                    key_fields: fields.clone(),
                    first_rule: number,
                    ..Default::default()
                });
                subtables.len() - 1
            });
            xdp_steps += subtables[at].insert(number, &keys, rule_steps);
            if xdp_steps <= XDP_STEP_BUDGET {
                table.xdp_rules += 1;
            }
        }
        table.rules.push(CompiledRule { first_check: 0, check_count: 0, priority: default_priority as u16 });
        let headers = table.checks.iter().filter(|check| check.field.kind == PacketField::SipHeader);
        let initials =
            headers.flat_map(|check| [table.patterns[check.high as usize].text[0], check.field.offset as u8]);
        table.sip_initials = sip::Initials::of(initials.filter(|&initial| initial != 0));
        for subtable in subtables {
            table.add_subtable(subtable);
        }
        table
    }

    fn add_rule(&mut self, mut checks: Vec<FieldCheck>, action: Action) {
        // Searches go last and parsing before them, so that a cheaper check may spare them.
        checks.sort_by_key(|check| (check.field.kind.is_searched(), check.field.kind.is_parsed()));
        self.rules.push(CompiledRule {
            first_check: self.checks.len() as u32,
            check_count: checks.len() as u16,
            priority: if let Action::Rank(priority) = action { priority as u16 } else { PRIORITY_DROP },
        });
        self.checks_reach = checks.iter().map(reach_of).fold(self.checks_reach, usize::max);
        self.checks.extend(checks);
    }

    fn add_subtable(&mut self, subtable: SubtableBuilder) {
        let keys: Vec<u64> = subtable.slots.keys().copied().collect();
        let hash = PerfectHash::new(&keys, &mut self.displacements, self.slots.len());
        self.slots.resize(self.slots.len() + hash.slot_count as usize, HashSlot::EMPTY);
        for (key, slot) in subtable.slots {
            let candidate_list = self.add_candidate_list(&slot.candidates);
            let matched_rule = slot.matched_rule.unwrap_or(NO_RULE).into();
            self.slots[hash.find_among_all(key, &self.displacements)] = HashSlot { key, candidate_list, matched_rule };
        }
        self.subtables.push(Subtable {
            hash,
            first_key_field: self.key_fields.len() as u32,
            key_field_count: subtable.key_fields.len() as u16,
            first_rule: subtable.first_rule,
        });
        self.key_fields.extend(subtable.key_fields);
    }

    /// Says where the list starts.
    fn add_candidate_list(&mut self, rules: &[u16]) -> u32 {
        if rules.is_empty() {
            return NO_CANDIDATES;
        }
        let start = self.candidates.len() as u32;
        self.candidates.extend(rules);
        self.candidates.push(NO_RULE);
        start
    }
}

impl SubtableBuilder {
    /// Adds a rule that takes `steps` to check, and says how much longer that makes the subtable's worst case.
    fn insert(&mut self, rule: u16, keys: &[LookupKey], steps: usize) -> usize {
        let before = self.worst_steps;
        for key in keys {
            let slot = self.slots.entry(key.value).or_default();
            if slot.matched_rule.is_some() {
                // An earlier rule takes every message with this key.
                continue;
            }
            if key.proves_match {
                slot.matched_rule = Some(rule);
            } else {
                slot.candidates.push(rule);
                slot.steps += steps;
                self.worst_steps = self.worst_steps.max(slot.steps);
            }
        }
        self.worst_steps - before
    }
}

fn is_cheap_key(FieldCheck { field, .. }: &FieldCheck) -> bool {
    field.kind == PacketField::Payload && field.negated_checks == 0
}

fn reach_of(FieldCheck { field, .. }: &FieldCheck) -> usize {
    match field.kind {
        PacketField::Contains => field.offset.into(),
        // A digit too many is what makes a number too long.
        PacketField::Decimal => usize::from(field.offset) + MAX_DECIMAL_DIGITS + 1,
        PacketField::SyslogSeverity => syslog::REACH,
        PacketField::DnsType | PacketField::DnsZone => dns::REACH,
        kind if kind.is_parsed() || kind.is_searched() => u16::MAX.into(),
        _ => field.min_payload_len.into(),
    }
}

/// What a field may cost. A step tries eight positions of a text, or passes four elements of a list.
fn xdp_steps_of(field: &MaskedField) -> usize {
    1 + match field.kind {
        PacketField::Contains => usize::from(field.offset).min(MAX_MESSAGE) / 8,
        kind if kind.is_parsed() || kind.is_searched() => MAX_ELEMENTS / 4,
        _ => 0,
    }
}
