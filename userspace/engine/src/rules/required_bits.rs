//! Gathers the bits of a message that a rule's exact checks fix.

use super::layout::{MaskedField, PacketField};
use super::words::left_aligned;
use std::collections::BTreeMap;

/// A field, and the value that it must have.
#[derive(Clone, Copy)]
pub(super) struct RequiredField {
    pub field: MaskedField,
    pub value: u64,
}

#[derive(Clone, Copy, Default)]
struct RequiredByte {
    mask: u8,
    value: u8,
}

/// What a message must have: some bits of payload bytes, and of other fields.
#[derive(Clone, Default)]
pub(super) struct RequiredBits {
    /// By offset.
    payload: BTreeMap<usize, RequiredByte>,
    min_payload_len: usize,
    /// By kind and offset.
    other_fields: BTreeMap<(PacketField, u16), RequiredField>,
    /// Two conditions spoke of the same bits, and may disagree.
    pub has_overlap: bool,
}

impl RequiredField {
    /// Adds the byte that is `index` bytes into a payload field.
    fn add_byte(&mut self, index: usize, byte: RequiredByte) {
        self.field.mask |= left_aligned(&[byte.mask]) >> (8 * index);
        self.value |= left_aligned(&[byte.value]) >> (8 * index);
    }
}

impl RequiredBits {
    pub(super) fn add(&mut self, field: MaskedField, value: u64) {
        if field.kind != PacketField::Payload {
            let replaced = self.other_fields.insert((field.kind, field.offset), RequiredField { field, value });
            self.has_overlap |= replaced.is_some();
            return;
        }
        self.min_payload_len = self.min_payload_len.max(field.min_payload_len.into());
        let bytes = field.mask.to_be_bytes().into_iter().zip(value.to_be_bytes());
        for (index, (mask, value)) in bytes.enumerate() {
            if mask != 0 {
                let byte = self.payload.entry(usize::from(field.offset) + index).or_default();
                self.has_overlap |= byte.mask & mask != 0;
                byte.mask |= mask;
                byte.value |= value;
            }
        }
    }

    /// Packs neighbouring bytes into one field, so that several small conditions cost one read.
    pub(super) fn packed_fields(&self) -> Vec<RequiredField> {
        let mut fields: Vec<RequiredField> = Vec::new();
        for (&offset, &byte) in &self.payload {
            if fields.last().is_none_or(|last| offset >= usize::from(last.field.offset) + 8) {
                fields.push(self.empty_payload_field(offset));
            }
            let last = fields.last_mut().expect("there is one by now");
            last.add_byte(offset - usize::from(last.field.offset), byte);
        }
        if fields.is_empty() && self.min_payload_len > 0 {
            fields.push(self.empty_payload_field(0));
        }
        fields.extend(self.other_fields.values());
        fields
    }

    /// The value of a payload field, if all its bits are fixed. Conditions at several offsets may fix them together.
    pub(super) fn payload_value(&self, field: MaskedField) -> Option<u64> {
        let start = usize::from(field.offset);
        let mut fixed = self.empty_payload_field(start);
        for (&offset, &byte) in self.payload.range(start..start + 8) {
            fixed.add_byte(offset - start, byte);
        }
        let all_fixed = field.mask & !fixed.field.mask == 0;
        let long_enough = self.min_payload_len >= field.min_payload_len.into();
        (all_fixed && long_enough).then_some(fixed.value & field.mask)
    }

    /// A field that asks only for the payload's length.
    fn empty_payload_field(&self, offset: usize) -> RequiredField {
        RequiredField { field: MaskedField::new(PacketField::Payload, offset, self.min_payload_len, 0), value: 0 }
    }
}
