//! Tells whether two replicas merge by the same rules.

use itertools::Itertools;
use sha2::{Digest, Sha256};

use crate::record::Rules;

pub fn of(rules: &Rules) -> String {
    let mut hash = Sha256::new();
    let fields = rules.table.iter().map(ToString::to_string).sorted();
    for line in [rules.key.join(", ")].into_iter().chain(fields) {
        hash.update(line + "\n");
    }
    let bytes = hash.finalize().into_iter().take(8);
    bytes.map(|byte| format!("{byte:02x}")).collect()
}
