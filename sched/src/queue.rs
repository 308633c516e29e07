//! A queue in which projects take turns.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use crate::Ticket;

#[derive(Debug)]
pub struct FairQueue<T> {
    /// None is empty.
    lines: HashMap<Arc<str>, BTreeMap<Ticket, T>>,
    /// Each project that has a line, the next to be served first.
    turns: VecDeque<Arc<str>>,
    projects: HashMap<Ticket, Arc<str>>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { lines: HashMap::new(), turns: VecDeque::new(), projects: HashMap::new() }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.projects.len()
    }

    pub fn push(&mut self, project: &str, ticket: Ticket, item: T) {
        let project = self
            .lines
            .get_key_value(project)
            .map(|(name, _)| name.clone())
            .unwrap_or_else(|| self.turns.push_back_mut(project.into()).clone());
        self.lines.entry(project.clone()).or_default().insert(ticket, item);
        self.projects.insert(ticket, project);
    }

    pub fn peek(&self) -> Option<(&Ticket, &T)> {
        self.lines[self.turns.front()?].first_key_value()
    }

    pub fn pop(&mut self) -> Option<(Ticket, T)> {
        let ticket = *self.peek()?.0;
        self.turns.rotate_left(1);
        Some((ticket, self.remove(ticket)?))
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let project = self.projects.remove(&ticket)?;
        let line = self.lines.get_mut(&project)?;
        let item = line.remove(&ticket);
        if line.is_empty() {
            self.lines.remove(&project);
            self.turns.retain(|other| *other != project);
        }
        item
    }

    /// Whether it would still have less of the queue than another project has now.
    pub fn is_owed_a_place(&self, project: &str) -> bool {
        let own = self.lines.get(project).map_or(0, BTreeMap::len);
        self.lines.values().any(|line| line.len() > own + 1)
    }

    pub fn last_of_longest(&self) -> Option<Ticket> {
        let ends = self.lines.values().filter_map(|line| Some((line.len(), *line.last_key_value()?.0)));
        ends.max().map(|(_, ticket)| ticket)
    }
}
