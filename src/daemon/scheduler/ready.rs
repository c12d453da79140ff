//! The keys that can be written now.

use std::collections::VecDeque;

use crate::merge::Key;

/// A key, with the input of its first record.
pub type Ready = (usize, Key);

/// Each input has a line of its own and the lines take turns, so a backlog delays only its input.
#[derive(Default)]
pub struct ReadyKeys {
    lines: Vec<VecDeque<Key>>,
    turn: usize,
}

impl ReadyKeys {
    pub fn len(&self) -> usize {
        self.lines.iter().map(VecDeque::len).sum()
    }

    pub fn pop(&mut self) -> Option<Ready> {
        let count = self.lines.len();
        let mut inputs = (self.turn..self.turn + count).map(|input| input % count);
        let (input, key) =
            inputs.find_map(|input| Some((input, self.lines[input].pop_front()?)))?;
        self.turn = input + 1;
        Some((input, key))
    }

    /// Undoes the last `pop`.
    pub fn put_back(&mut self, (input, key): Ready) {
        self.lines[input].push_front(key);
        self.turn = input;
    }
}

impl Extend<Ready> for ReadyKeys {
    fn extend<T: IntoIterator<Item = Ready>>(&mut self, keys: T) {
        for (input, key) in keys {
            if self.lines.len() <= input {
                self.lines.resize_with(input + 1, VecDeque::new);
            }
            self.lines[input].push_back(key);
        }
    }
}
