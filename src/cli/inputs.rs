//! Looks up the value of `--input`.

use anyhow::Context;
use itertools::Itertools;

use crate::daemon::Input;

pub fn named<'a>(inputs: &'a [Input], name: &str) -> anyhow::Result<&'a Input> {
    let found = inputs.iter().find(|input| input.name == name);
    found.with_context(|| {
        let names = inputs.iter().map(|input| &input.name).join(", ");
        format!("no input is called {name:?}; the inputs are {names}")
    })
}
