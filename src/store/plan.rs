//! Merges each run into the document that was read, and collects the statements. No I/O.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use mongodb::bson::oid::ObjectId;
use mongodb::bson::{DateTime, RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};

use super::read::SIZE;
use super::{Batch, CollectionInfo, Outcome, Report, Run, RunReport, Statements, patch};
use crate::merge::document;
use crate::merge::identity::holds;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Edit, Edits, ID, Merged, Options, Record, Rules, merge, new_document};
use crate::mongo::Verb;

const MAX_DOCUMENT_BYTES: usize = 16 << 20;
/// No further run is planned once the statements take this much.
const MAX_PLAN_BYTES: usize = 4 << 20;
/// Each statement costs both sides time in proportion to its whole document.
const MAX_RUN_WORK_BYTES: usize = 64 << 20;
/// A longer statement costs the server no less for each document.
const MAX_SHARED: usize = 128;

pub struct Plan<'a> {
    batch: &'a Batch,
    rules: &'a Rules,
    info: &'a CollectionInfo,
    /// The documents come with their `SIZE`.
    has_sizes: bool,
    bytes: usize,
    left_out: u64,
    left_out_sample: String,
    /// For each run, what is true if all of its statements apply.
    reports: Vec<RunReport>,
    inserts: Command,
    /// The patches of first tries, which will share statements.
    patches: Vec<(Target, ObjectId, RawDocumentBuf)>,
    apart: Command,
    /// An ordered command for each run that has several statements in turn.
    in_turn: Vec<Command>,
}

pub struct Command {
    pub verb: Verb,
    pub statements: Vec<RawDocumentBuf>,
    /// One for each document that must change.
    pub targets: Vec<Target>,
    /// Each target has the statement at its index, and an error there is about its records.
    pub has_own_errors: bool,
}

/// Some records of one run, by their indexes.
pub struct Target {
    pub run: usize,
    pub records: Range<usize>,
}

/// What some records do to a document.
enum Change {
    None,
    Insert(RawDocumentBuf),
    Patch {
        patch: RawDocumentBuf,
        /// The document afterwards, if further statements build on it.
        after: Option<RawDocumentBuf>,
        /// It writes only the subdocuments, and the records must then be merged again.
        is_partial: bool,
    },
}

impl Command {
    fn new(verb: Verb, has_own_errors: bool) -> Self {
        Self {
            verb,
            statements: Vec::new(),
            targets: Vec::new(),
            has_own_errors,
        }
    }

    fn push(&mut self, target: Target, statement: RawDocumentBuf) {
        self.targets.push(target);
        self.statements.push(statement);
    }
}

impl<'a> Plan<'a> {
    pub fn new(batch: &'a Batch, rules: &'a Rules, info: &'a CollectionInfo) -> Self {
        Self {
            batch,
            rules,
            info,
            has_sizes: batch.needs_exact_read(),
            bytes: 0,
            left_out: 0,
            left_out_sample: String::new(),
            reports: vec![RunReport::default(); batch.runs.len()],
            inserts: Command::new(Verb::Insert, false),
            patches: Vec::new(),
            apart: Command::new(Verb::Update, true),
            in_turn: Vec::new(),
        }
    }

    /// Plans the run at `index`, and says whether there is room for another.
    pub fn add(&mut self, index: usize, stored: Option<&RawDocument>) -> bool {
        let run = &self.batch.runs[index];
        if run.is_apart {
            let mut hasher = DefaultHasher::new();
            stored.map(RawDocument::as_bytes).hash(&mut hasher);
            self.reports[index].document = hasher.finish();
        }
        let has_nameless = run.records.iter().any(|record| record.lacks_name);
        if has_nameless && stored.is_none() && !run.is_apart {
            // Only the exact read of a retry shows that the company is gone.
            self.reports[index].miss(0, false);
        } else if has_nameless && !self.has_all_identifiers(stored, run) {
            self.add_one_by_one(index, run, stored);
        } else if run.statements == Statements::Together || run.records.len() == 1 {
            self.add_together(index, run, stored);
        } else {
            self.add_one_by_one(index, run, stored);
        }
        self.bytes < MAX_PLAN_BYTES
    }

    /// Whether no record of the run can take an identifier away from a later one.
    fn has_all_identifiers(&self, stored: Option<&RawDocument>, run: &Run) -> bool {
        let Some(company) = stored.map(|stored| self.rules.view(stored)) else {
            return false;
        };
        let mut sent = run
            .records
            .iter()
            .flat_map(|record| record.identifiers(self.rules));
        sent.all(|identifier| holds(&company, &identifier, self.rules))
    }

    fn is_its_company(&self, stored: Option<&RawDocument>, record: &Record) -> bool {
        let has_identifier = |stored| {
            let company = self.rules.view(stored);
            record
                .identifiers(self.rules)
                .any(|identifier| holds(&company, &identifier, self.rules))
        };
        !record.lacks_name || stored.is_some_and(has_identifier)
    }

    fn add_together(&mut self, index: usize, run: &Run, stored: Option<&RawDocument>) {
        let records: Vec<&Record> = run.records.iter().map(AsRef::as_ref).collect();
        let target = Target {
            run: index,
            records: 0..records.len(),
        };
        let change = match self.change(run, &records, stored, self.unread_bytes(stored)) {
            Ok(change) => change,
            // Only one by one does it show which of them is at fault.
            Err(_) if records.len() > 1 => return self.add_one_by_one(index, run, stored),
            Err(why) => return self.reports[index].outcomes.push(Outcome::Refused(why)),
        };
        let report = &mut self.reports[index];
        // A record that is merged into another's insert counts as an update.
        let further = match change {
            Change::None => Outcome::Unchanged,
            _ => Outcome::Updated,
        };
        report.outcomes.push(change.outcome());
        report.outcomes.resize(records.len(), further);
        if let Change::Patch {
            is_partial: true, ..
        } = change
        {
            report.miss(0, true);
        }
        // Other types of `_id` have values that the server may take for equal.
        let id = stored.and_then(|stored| stored.get_object_id(ID).ok());
        match (change, id) {
            (Change::None, _) => {}
            (Change::Insert(document), _) if !run.is_apart => self.inserts.push(target, document),
            (Change::Patch { patch, .. }, Some(id)) if !run.is_apart => {
                self.patches.push((target, id, patch));
            }
            (change, _) => {
                if let Some((statement, _)) = self.own_statement(run, change, stored) {
                    self.apart.push(target, statement);
                }
            }
        }
    }

    fn add_one_by_one(&mut self, index: usize, run: &Run, stored: Option<&RawDocument>) {
        let is_independent = run.statements == Statements::Independent;
        let mut command = Command::new(Verb::OrderedUpdate, true);
        let (unread, mut latest, mut work) = (self.unread_bytes(stored), None, 0);
        for (position, record) in run.records.iter().enumerate() {
            let document = latest.as_deref().or(stored);
            work += document.map_or(0, |document| document.as_bytes().len());
            if position > 0 && (work > MAX_RUN_WORK_BYTES || self.bytes >= MAX_PLAN_BYTES) {
                break;
            }
            let change = if self.is_its_company(document, record) {
                self.change(run, &[record], document, unread)
                    .map_err(Outcome::Refused)
            } else {
                Err(Outcome::Unmatched)
            };
            // The scheduler moves the time of what follows a refusal.
            let last = self.reports[index].outcomes.last();
            if change.is_ok() && last.is_some_and(Outcome::is_rejection) {
                break;
            }
            // Once an independent statement applies, those after it were planned wrongly.
            if !is_independent || command.targets.is_empty() {
                self.reports[index].outcomes.push(match &change {
                    Ok(change) => change.outcome(),
                    Err(rejection) => rejection.clone(),
                });
            }
            let planned = change
                .ok()
                .and_then(|change| self.own_statement(run, change, document));
            if let Some((statement, after)) = planned {
                let records = position..position + 1;
                command.push(
                    Target {
                        run: index,
                        records,
                    },
                    statement,
                );
                work += unread;
                if !is_independent {
                    latest = after;
                }
            }
        }
        if is_independent {
            self.apart.targets.append(&mut command.targets);
            self.apart.statements.append(&mut command.statements);
        } else {
            self.in_turn.push(command);
        }
    }

    /// `unread` is the bytes of the document that the read left out. An error refuses the records.
    fn change(
        &mut self,
        run: &Run,
        records: &[&Record],
        stored: Option<&RawDocument>,
        unread: usize,
    ) -> Result<Change, String> {
        // After the read, or a stamp that has just been written would seem to be ahead.
        let now = DateTime::now();
        // Before the merge, which would make a copy of a list for each source.
        for record in records {
            ensure_fits(record.stored_bytes())?;
        }
        let Some(stored) = stored else {
            let merged = new_document(records, self.rules, now).map_err(|e| e.to_string())?;
            let document = self.take_edits(merged).apply(&document::NOTHING);
            ensure_fits(document.as_bytes().len())?;
            self.bytes += document.as_bytes().len();
            return Ok(Change::Insert(document));
        };
        let mut options = Options::from(now);
        options.is_contended = run.is_contended;
        // The history must never be why a record does not fit.
        self.patch(run, records, stored, unread, options)
            .or_else(|why| {
                options.history_bytes = 0;
                if self.rules.history == 0 {
                    return Err(why);
                }
                self.patch(run, records, stored, unread, options)
            })
    }

    fn patch(
        &mut self,
        run: &Run,
        records: &[&Record],
        stored: &RawDocument,
        unread: usize,
        options: Options,
    ) -> Result<Change, String> {
        let view = self.rules.view(stored);
        let merged = merge(&view, records, self.rules, options).map_err(|e| e.to_string())?;
        let mut edits = self.take_edits(merged);
        if !edits.has_changes() {
            return Ok(Change::None);
        }
        let has_nameless = records.iter().any(|record| record.lacks_name);
        for field in self.rules.identifier_fields().filter(|_| has_nameless) {
            edits.guard_at(&field.path.names);
        }
        let is_whole_run = records.len() == run.records.len();
        // A source's subdocument is its own, so that write lands however busy the company's fields
        // are. But what can refuse a value must see all of a record at once.
        let is_partial = run.is_contended
            && is_whole_run
            && !has_nameless
            && !self.info.may_refuse
            && !self.info.has_special_index
            && view.object(BY_SOURCE).is_some()
            && ensure_fits(unread + edits.apply(&view).as_bytes().len()).is_ok()
            && edits.narrow_to(BY_SOURCE);
        for name in &self.rules.key_names {
            edits.put(name, Edit::Guard);
        }
        let patch = patch::patch(&edits, &view);
        // An appended entry's name can take more bytes in the document than in the patch.
        let most_bytes = unread + stored.as_bytes().len() + 2 * patch.as_bytes().len();
        let after = (!is_whole_run || most_bytes > MAX_DOCUMENT_BYTES).then(|| edits.apply(&view));
        if let Some(after) = &after {
            ensure_fits(
                (unread + after.as_bytes().len()).saturating_sub(size_field_bytes(stored)),
            )?;
        }
        self.bytes += patch.as_bytes().len();
        Ok(Change::Patch {
            patch,
            after,
            is_partial,
        })
    }

    /// The bytes of the fields that the read left out. Only an exact read tells.
    fn unread_bytes(&self, stored: Option<&RawDocument>) -> usize {
        if self.has_sizes
            && let Some(stored) = stored
            && let Ok(whole) = stored.get_i32(SIZE)
        {
            return (whole as usize + size_field_bytes(stored))
                .saturating_sub(stored.as_bytes().len());
        }
        0
    }

    fn take_edits<'m>(&mut self, merged: Merged<'m>) -> Edits<'m> {
        self.left_out += merged.left_out.len() as u64;
        if let Some(field) = merged.left_out.first() {
            self.left_out_sample = field.path.to_string();
        }
        merged.edits
    }

    /// Also returns the document afterwards, if that is known.
    fn own_statement(
        &self,
        run: &Run,
        change: Change,
        stored: Option<&RawDocument>,
    ) -> Option<(RawDocumentBuf, Option<RawDocumentBuf>)> {
        let (statement, after) = match change {
            Change::None => return None,
            // As an upsert that matches nothing, so that it is the same command as a trial's control.
            Change::Insert(document) => {
                let filter = self.filter(run, document::get(&document, ID));
                let upsert = rawdoc! {"q": filter, "u": document.clone(), "upsert": true};
                (upsert, Some(document))
            }
            Change::Patch { patch, after, .. } => {
                let filter = self.filter(run, document::get(stored?, ID));
                (patch::own_statement(filter, patch), after)
            }
        };
        Some((self.info.collation.make_raw_simple(statement), after))
    }

    /// With the key, which leads the statement to one shard.
    fn filter(&self, run: &Run, id: Option<RawBsonRef>) -> RawDocumentBuf {
        let mut filter = self.rules.key_filter(&run.records[0].key);
        if let Some(id) = id {
            filter.append(ID, id);
        }
        filter
    }

    pub fn finish(mut self) -> (Report, Vec<Command>) {
        let mut shared = Command::new(Verb::Update, false);
        let patches = std::mem::take(&mut self.patches);
        for some in patches.chunks(MAX_SHARED) {
            let statement = if let [(target, id, patch)] = some {
                let filter = self.filter(&self.batch.runs[target.run], Some((*id).into()));
                patch::own_statement(filter, patch.clone())
            } else {
                let ids: RawArrayBuf = some.iter().map(|(_, id, _)| *id).collect();
                let patches: Vec<&RawDocument> = some.iter().map(|(.., patch)| &**patch).collect();
                patch::shared_statement(ids, &patches)
            };
            shared
                .statements
                .push(self.info.collation.make_raw_simple(statement));
        }
        shared.targets = patches.into_iter().map(|(target, ..)| target).collect();
        let mut commands = vec![self.inserts, shared, self.apart];
        commands.append(&mut self.in_turn);
        commands.retain(|command| !command.targets.is_empty());
        let report = Report {
            runs: self.reports,
            races: 0,
            left_out: self.left_out,
            left_out_sample: self.left_out_sample,
        };
        (report, commands)
    }
}

impl Change {
    fn outcome(&self) -> Outcome {
        match self {
            Self::None => Outcome::Unchanged,
            Self::Insert(_) => Outcome::Inserted,
            Self::Patch { .. } => Outcome::Updated,
        }
    }
}

/// What the read has added to the document: a type, a name and a number.
fn size_field_bytes(stored: &RawDocument) -> usize {
    stored.get_i32(SIZE).map_or(0, |_| SIZE.len() + 6)
}

fn ensure_fits(bytes: usize) -> Result<(), String> {
    if bytes > MAX_DOCUMENT_BYTES {
        return Err(format!(
            "the document would take {bytes} bytes, and MongoDB allows 16 MB"
        ));
    }
    Ok(())
}
