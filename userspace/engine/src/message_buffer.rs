//! Copies of messages, side by side in one buffer that is used again and again.

/// Each message is its bytes and a `T` that describes it.
pub struct MessageBuffer<T> {
    /// Each with the length of its bytes.
    items: Vec<(T, u32)>,
    bytes: Vec<u8>,
}

impl<T> Default for MessageBuffer<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: Vec::new() }
    }
}

impl<T> MessageBuffer<T> {
    pub fn with_capacity(messages: usize, bytes: usize) -> Self {
        Self { items: Vec::with_capacity(messages), bytes: Vec::with_capacity(bytes) }
    }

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
        let mut rest = &self.bytes[..];
        self.items.iter().map_while(move |(item, len)| Some((item, rest.split_off(..*len as usize)?)))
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
