//! `$unset`, by which a record says that some fields have no value.

use mongodb::bson::RawBson;

use super::Json;
use super::value::{clean, wrong_type};
use crate::merge::Reason::Invalid;
use crate::merge::extra::{EXTRA, ExtraUpdate, Usage, stored_name};
use crate::merge::{Record, Rejection, Rules, UNSET};
use crate::text;

/// Gives each named field a null. The names are the stored ones.
pub fn read(object: &Json, record: &mut Record, rules: &Rules) -> Result<(), Rejection> {
    let Some(names) = object
        .field(UNSET)
        .filter(|names| !matches!(names, Json::Null))
    else {
        return Ok(());
    };
    let mut usage = Usage::default();
    for name in names.entries() {
        let name = name
            .as_str()
            .ok_or_else(|| wrong_type(&format!("an entry of `{UNSET}`"), "text", name))?;
        let name = clean(name);
        let invalid = |why: &str| {
            Invalid.because(format!(
                "`{UNSET}` names {:?}, {why}",
                text::excerpt(&name, 100)
            ))
        };
        if rules.key.iter().any(|part| *part == name) {
            return Err(invalid("which is a part of the key"));
        }
        let mut has_rule = false;
        for field in &rules.table {
            let rest = field.path.as_str().strip_prefix(&*name);
            if !rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.')) {
                continue;
            }
            has_rule = true;
            if !field.rule.has_stamp() {
                return Err(invalid(
                    "but only the rules newest and current can remove a value",
                ));
            }
            if record
                .value(field.row)
                .is_some_and(|value| value.as_null().is_none())
            {
                return Err(invalid("for which the record also has a value"));
            }
            record.set(field.row, RawBson::Null);
        }
        if has_rule {
            continue;
        }
        let field = rules.extra_field(&path_in_extra(&name, rules));
        let field = field.ok_or_else(|| invalid("which has no rule"))?;
        match record
            .extra
            .iter()
            .find(|update| update.field.path == field.path)
        {
            Some(update) if update.value != RawBson::Null => {
                return Err(invalid("for which the record also has a value"));
            }
            Some(_) => {}
            None => {
                let more = usage.with(&field, None, RawBson::Null.as_raw_bson_ref());
                usage = more.ok_or_else(|| invalid("and more fields than extra can hold"))?;
                let value = RawBson::Null;
                record.extra.push(ExtraUpdate { field, value });
            }
        }
    }
    Ok(())
}

/// `extra.city` and `city` are the same field. A dot leads into an object only beside a rule.
fn path_in_extra(name: &str, rules: &Rules) -> String {
    if let Some(stored) = name.strip_prefix(&format!("{EXTRA}.")) {
        let parts: Vec<_> = stored
            .splitn(8, '.')
            .map(|part| stored_name(part, true))
            .collect();
        return parts.join(".");
    }
    match name.rsplit_once('.') {
        Some((parent, rest))
            if rules
                .table
                .iter()
                .any(|field| field.path.as_str().starts_with(&format!("{parent}."))) =>
        {
            format!("{parent}.{}", stored_name(rest, false))
        }
        _ => stored_name(name, false),
    }
}
