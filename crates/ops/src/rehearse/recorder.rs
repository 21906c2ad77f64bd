//! A terminal wrapper that records the finished steps of the rolling update for the report, and
//! passes everything on to the operator.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use windlass_assets::Progress;
use windlass_plan::Step;
use windlass_provider::ProviderUi;
use windlass_spec::Secret;

use crate::events::{Event, EventKind};
use crate::session::Ui;
use crate::wait::Wait;

pub(super) struct Recorder {
    operator: Rc<dyn Ui>,
    finished: RefCell<Vec<Event>>,
}

impl Recorder {
    pub fn new(operator: Rc<dyn Ui>) -> Self {
        Self {
            operator,
            finished: RefCell::default(),
        }
    }

    pub fn take_finished(&self) -> Vec<Event> {
        self.finished.take()
    }
}

impl Ui for Recorder {
    fn event(&self, event: &Event) {
        self.operator.event(event);
        if event.kind == EventKind::Finished {
            self.finished.borrow_mut().push(event.clone());
        }
    }

    fn waiting(&self, wait: &Wait) {
        self.operator.waiting(wait);
    }

    fn passphrase(&self, is_new: bool) -> Result<Secret> {
        self.operator.passphrase(is_new)
    }
}

impl ProviderUi for Recorder {
    fn warn(&self, message: &str) {
        self.operator.warn(message);
    }

    fn doing(&self, activity: &str) {
        self.operator.doing(activity);
    }

    fn finished(&self, step: &Step) {
        self.operator.finished(step);
    }

    fn catch_interrupt(&self, is_on: bool) {
        self.operator.catch_interrupt(is_on);
    }

    fn is_interrupted(&self) -> bool {
        self.operator.is_interrupted()
    }
}

impl Progress for Recorder {
    fn downloading(&self, what: &str, done: u64, total: Option<u64>) {
        self.operator.downloading(what, done, total);
    }

    fn downloaded(&self, what: &str) {
        self.operator.downloaded(what);
    }
}
