//! What `check` finds out about MongoDB.

use mongodb::bson::{Bson, doc};

use super::classify::is_timeout;
use super::{CollectionInfo, Obstacle, Store};
use crate::finding::{Finding, Status};
use crate::mongo::{Error, UNAUTHORIZED, WRITE_DEADLINE};

fn failure(obstacle: Obstacle) -> Finding {
    let (check, remedy) = match &obstacle {
        Obstacle::Duplicates(_) => ("duplicates", "run `company-worker dedupe --apply`"),
        Obstacle::Collation(_) => ("unique index", "drop that index"),
        Obstacle::IndexRefused(_) => ("unique index", "use another collection"),
        Obstacle::Mongo(error) => match error {
            Error::Setup { cause, remedy } | Error::HungUp { cause, remedy } => {
                return Finding::fail("mongodb", cause, remedy);
            }
            Error::Credentials(_) => (
                "mongodb login",
                "fix the user, password and authSource in mongo.url",
            ),
            Error::Server {
                code: UNAUTHORIZED, ..
            } => ("mongodb", "grant the user the readWrite role"),
            Error::Unconfirmed(_) => (
                "mongodb",
                "bring back enough members of the replica set to confirm a write",
            ),
            Error::Server { .. } | Error::Passing(_) | Error::Unreadable(_) => (
                "mongodb",
                "make sure that mongo.url leads to a primary, and see the server's log",
            ),
            Error::Unanswered(_) | Error::Other(_) => (
                "mongodb",
                "start MongoDB, or fix the hosts and the TLS options in mongo.url",
            ),
        },
    };
    Finding::fail(check, obstacle, remedy)
}

impl Store {
    /// The diagnosis, and then a dry run of what `run` does first.
    pub async fn diagnose_fully(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.diagnose_url());
        if let Err(obstacle) = self.examine(&mut findings).await {
            findings.push(failure(obstacle));
        }
        findings
    }

    async fn examine(&self, findings: &mut Vec<Finding>) -> Result<(), Obstacle> {
        findings.extend(self.diagnose().await?);
        if findings.iter().any(|found| found.status == Status::Fail) {
            return Ok(());
        }

        let info = self.inspect().await;
        let mut needed = vec!["find", "insert", "update", "listIndexes"];
        let is_indexed = |info: &CollectionInfo| info.unindexed.is_empty();
        let needs_build = info
            .as_ref()
            .is_ok_and(|info| !info.as_ref().is_some_and(is_indexed));
        needed.extend(needs_build.then_some("createIndex"));
        let missing = self.missing_privileges(needed).await?;
        if !missing.is_empty() {
            let detail = format!("the user lacks {} on {}", missing.join(", "), self.name());
            findings.push(Finding::fail(
                "mongodb permissions",
                detail,
                "grant those, or the readWrite role",
            ));
            return Ok(());
        }
        let has_index = info?.is_some();
        self.probe().await?;
        findings.push(Finding::ok("mongodb permissions", "sufficient"));

        findings.push(if has_index {
            Finding::ok("unique index", "in place, so there are no duplicates")
        } else {
            self.scan_for_duplicates().await?
        });
        let unindexed = self.unindexed_identifiers(&self.indexes().await?).await?;
        if !unindexed.is_empty() {
            let detail = format!("no index yet on {}", unindexed.join(", "));
            findings.push(Finding::warn("identifiers", detail, "`run` builds it"));
        } else if !self.rules.identifiers.is_empty() {
            findings.push(Finding::ok("identifiers", "indexed"));
        }
        Ok(())
    }

    async fn scan_for_duplicates(&self) -> Result<Finding, Obstacle> {
        let scan = self.mongo.sample_duplicates(self.name(), &self.rules.key);
        let (detail, remedy) = match scan.await {
            Ok(Some(samples)) => return Err(Obstacle::Duplicates(samples)),
            Ok(None) => ("missing, with no duplicates in the way", "`run` builds it"),
            // The server has just taken a write, so it is not down.
            Err(error) if is_timeout(&error) => (
                "missing, and the scan for duplicates took too long to finish",
                "`company-worker dedupe` scans without a time limit; if it finds none, `run` builds the index",
            ),
            Err(error) => return Err(error.into()),
        };
        Ok(Finding::warn("unique index", detail, remedy))
    }

    /// The actions in `needed` that the user lacks. It is empty with no login, since then either
    /// all is allowed or the first command fails.
    async fn missing_privileges(
        &self,
        mut needed: Vec<&'static str>,
    ) -> Result<Vec<&'static str>, Error> {
        let command = doc! {"connectionStatus": 1, "showPrivileges": true};
        let status = self.mongo.run(command, WRITE_DEADLINE).await?;
        let login = status.get_document("authInfo")?;
        if login.get_array("authenticatedUsers")?.is_empty() {
            return Ok(Vec::new());
        }
        for privilege in login
            .get_array("authenticatedUserPrivileges")?
            .iter()
            .filter_map(Bson::as_document)
        {
            let resource = privilege.get_document("resource")?;
            let covers = |field, ours| {
                resource
                    .get_str(field)
                    .is_ok_and(|name| name.is_empty() || name == ours)
            };
            if resource.contains_key("anyResource")
                || covers("db", self.mongo.config.database.as_str())
                    && covers("collection", self.name())
            {
                let actions = privilege.get_array("actions")?;
                let allows = |action: &str| actions.contains(&action.into());
                needed.retain(|action| !allows(action) && !allows("anyAction"));
            }
        }
        Ok(needed)
    }
}
