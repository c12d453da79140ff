//! Numbered lines of bounded length, ended by LF, CRLF or CR.

use std::io::{self, BufRead, BufReader, Read};

use super::Row;

pub struct Lines<R> {
    input: BufReader<R>,
    max_bytes: usize,
    number: u64,
    after_cr: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, max_bytes: usize) -> Self {
        Self {
            input: BufReader::new(input),
            max_bytes,
            number: 0,
            after_cr: false,
        }
    }

    fn read(&mut self) -> io::Result<Option<Row<Vec<u8>>>> {
        if std::mem::take(&mut self.after_cr) && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let available = self.input.fill_buf()?;
            if available.is_empty() && line.is_empty() {
                return Ok(None);
            }
            let end = available
                .iter()
                .position(|byte| matches!(byte, b'\n' | b'\r'));
            if line.len() <= self.max_bytes {
                line.extend(&available[..end.unwrap_or(available.len())]);
            }
            self.after_cr = end.is_some_and(|end| available[end] == b'\r');
            let used = end.map_or(available.len(), |end| end + 1);
            self.input.consume(used);
            if end.is_some() || used == 0 {
                break;
            }
        }
        self.number += 1;
        Ok(Some(Row::bounded(self.number, line, self.max_bytes)))
    }
}

impl<R: Read> Iterator for Lines<R> {
    type Item = io::Result<Row<Vec<u8>>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
