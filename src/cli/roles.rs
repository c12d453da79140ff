//! Which replica does what for an input, as `status` and `check` show it.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::amqp::Queue;
use crate::daemon::Input;
use crate::daemon::turns::Peers;
use crate::finding::Finding;
use crate::lock::{Replica, Role};

const HOW_TO_SHARE: &str = "standby replicas share a backlog only if every record brings a time: send \
    observed_at, or have RabbitMQ add timestamp_in_ms with \
    `message_interceptors.incoming.set_header_timestamp.overwrite = false`";

pub struct Roles<'a> {
    queue: &'a str,
    /// Each consumer task, by its replica's name.
    tasks: Vec<(&'a str, Role)>,
    need_times: bool,
}

impl<'a> Roles<'a> {
    pub fn of(input: &'a Input, replicas: &'a [Replica]) -> Self {
        let queue = input.broker.queue_name(Queue::Work).as_str();
        let mut tasks = Vec::new();
        for replica in replicas {
            let of_queue = replica.tasks.iter().filter(|task| task.queue == queue);
            tasks.extend(of_queue.map(|task| (replica.name.as_str(), task.role)));
        }
        // A replica that was killed is still listed for a while, after the one that has taken over.
        let mut has_active = false;
        tasks
            .retain(|(_, role)| *role != Role::Active || !std::mem::replace(&mut has_active, true));
        tasks.sort_by_key(|(name, role)| (role.as_str(), *name));
        let now = Timestamp::now().as_second();
        let need_times = Peers {
            queue,
            replicas,
            now,
        }
        .need_times();
        Self {
            queue,
            tasks,
            need_times,
        }
    }

    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, role) in &self.tasks {
            lines.push(format!("{:<13} {name}", role.as_str()));
        }
        if self.need_times {
            lines.push(format!("note          {HOW_TO_SHARE}"));
        }
        lines
    }

    pub fn add_to(&self, row: &mut Value) {
        if !self.tasks.is_empty() {
            let tasks = self
                .tasks
                .iter()
                .map(|(name, role)| json!({"replica": name, "role": role}));
            row["roles"] = tasks.collect();
        }
        if self.need_times {
            row["note"] = HOW_TO_SHARE.into();
        }
    }

    pub fn finding(&self) -> Option<Finding> {
        let detail = format!("one task at a time has {}; {HOW_TO_SHARE}", self.queue);
        self.need_times.then(|| Finding::ok("sharing", detail))
    }
}
