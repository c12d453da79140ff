//! What `check` finds out about MongoDB.

use mongodb::bson::{Bson, doc};
use mongodb::options::Acknowledgment;

use super::{Obstacle, Store};
use crate::finding::Finding;
use crate::mongo::{Error, Topology, WRITE_DEADLINE};

impl Store {
    pub async fn check(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Err(obstacle) = self.examine(&mut findings).await {
            let (check, remedy) = match &obstacle {
                Obstacle::Duplicates(_) => ("duplicates", "run `company-worker dedupe --apply`"),
                Obstacle::Collation(_) => ("unique index", "drop that index"),
                Obstacle::Mongo(Error::Credentials(_)) => (
                    "mongodb login",
                    "mend the user, password and authSource in mongo.url",
                ),
                Obstacle::Mongo(_) => (
                    "mongodb",
                    "start MongoDB, or mend mongo.url or the user's roles",
                ),
            };
            findings.push(Finding::fail(check, obstacle, remedy));
        }
        findings
    }

    async fn examine(&self, findings: &mut Vec<Finding>) -> Result<(), Obstacle> {
        let topology = self.mongo.topology(WRITE_DEADLINE).await?;
        let build = self
            .mongo
            .run(doc! {"buildInfo": 1}, WRITE_DEADLINE)
            .await?;
        findings.push(Finding::ok(
            "mongodb",
            format_args!("reached, {topology:?}"),
        ));
        let version = build.get_str("version").unwrap_or_default();
        findings.push(Finding::of_version("mongodb version", version, [6, 0], 8));
        findings.push(self.check_write_concern(topology));

        let has_index = self.inspect().await.map(|target| target.is_some());
        let mut needed = vec!["find", "insert", "update", "listIndexes"];
        needed.extend(matches!(has_index, Ok(false)).then_some("createIndex"));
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
        let has_index = has_index?;
        self.probe().await?;
        findings.push(Finding::ok("mongodb permissions", "sufficient"));

        let key = &self.rules.key;
        if has_index {
            findings.push(Finding::ok(
                "unique index",
                "in place, so there are no duplicates",
            ));
        } else if let Some(samples) = self.mongo.sample_duplicates(self.name(), key).await? {
            return Err(Obstacle::Duplicates(samples));
        } else {
            findings.push(Finding::warn(
                "unique index",
                "missing, with no duplicates in the way",
                "`run` builds it",
            ));
        }
        for index in self
            .indexes()
            .await?
            .iter()
            .filter(|i| i.unique && !i.is_on(key))
        {
            let detail = format!("records that collide in {} are rejected", index.name);
            findings.push(Finding::warn(
                "other unique index",
                detail,
                "drop it if that is not meant",
            ));
        }
        Ok(())
    }

    fn check_write_concern(&self, topology: Topology) -> Finding {
        let concern = &self.mongo.config.write_concern;
        let is_everywhere =
            concern.w == Some(Acknowledgment::Majority) || topology == Topology::Standalone;
        if is_everywhere && concern.journal == Some(true) {
            return Finding::ok("write concern", "durable");
        }
        let detail = "not durable: a crash or a failover can lose acked records";
        Finding::warn(
            "write concern",
            detail,
            "remove w and journal from mongo.url",
        )
    }

    /// None with no login, since then either all is allowed or the first command fails.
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
