//! Copies of messages, side by side in one buffer that is used again and again.

pub struct Tray<T> {
    /// Each with the length of its bytes.
    items: Vec<(T, u32)>,
    bytes: Vec<u8>,
}

impl<T> Default for Tray<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: Vec::new() }
    }
}

impl<T> Tray<T> {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Adds an item with the bytes that `write` appends.
    #[inline]
    pub fn push(&mut self, item: T, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.items.push((item, (self.bytes.len() - start) as u32));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T, &[u8])> {
        self.items.iter().scan(&self.bytes[..], |rest, (item, len)| Some((item, rest.split_off(..*len as usize)?)))
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.bytes.clear();
    }

    /// Moves all that `other` has to the end of this one.
    pub fn take_from(&mut self, other: &mut Self) {
        if self.is_empty() {
            std::mem::swap(self, other);
        } else {
            self.items.append(&mut other.items);
            self.bytes.append(&mut other.bytes);
        }
    }
}
