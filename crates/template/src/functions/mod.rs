//! The functions that a template can call: Go's own, sprig's and kOps', in one file for each topic.

mod builtins;
mod call;
mod cases;
mod dates;
mod encodings;
mod kops;
mod lists;
mod logic;
mod mappings;
mod numbers;
mod paths;
mod random;
mod regexes;
mod text;
mod versions;

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use windlass_hint::hinted;

pub use call::Call;
pub use encodings::to_yaml;
pub use versions::Version;

use crate::limits;
use crate::value::Value;

const TOPICS: [&[Function]; 14] = [
    builtins::FUNCTIONS,
    cases::FUNCTIONS,
    dates::FUNCTIONS,
    encodings::FUNCTIONS,
    kops::FUNCTIONS,
    lists::FUNCTIONS,
    logic::FUNCTIONS,
    mappings::FUNCTIONS,
    numbers::FUNCTIONS,
    paths::FUNCTIONS,
    random::FUNCTIONS,
    regexes::FUNCTIONS,
    text::FUNCTIONS,
    versions::FUNCTIONS,
];

/// The functions that kOps has and this crate lacks. They fail only when they are called, so a
/// branch that is not taken may name them.
static NOT_SUPPORTED: Function = Function::at_least(
    "ago bcrypt buildCustomCert call dateModify date_modify decryptAES derivePassword durationRound encryptAES genCA \
     genCAWithKey genPrivateKey genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey \
     getHostByName hello htpasswd js mustDateModify mustToDate must_date_modify toDate urlJoin",
    0,
    |_| {
        bail!(hinted(
            "this function is not supported",
            "compute the value beforehand, and pass it with --set"
        ))
    },
);

type Body = fn(&Call) -> Result<Value>;

pub struct Function {
    /// The function's names, separated by spaces. sprig's `must` variants differ only in how they
    /// fail, so most are aliases here.
    names: &'static str,
    /// How many arguments the function needs.
    arguments: usize,
    /// Whether it also accepts more arguments than that.
    takes_more: bool,
    body: Body,
}

impl Function {
    const fn new(names: &'static str, arguments: usize, body: Body) -> Self {
        Self {
            names,
            arguments,
            takes_more: false,
            body,
        }
    }

    const fn at_least(names: &'static str, arguments: usize, body: Body) -> Self {
        Self {
            names,
            arguments,
            takes_more: true,
            body,
        }
    }

    /// Checks the number of arguments, runs the function, and checks its result against the limits.
    pub fn call(&self, call: &Call) -> Result<Value> {
        let given = call.arguments.len();
        ensure!(
            given == self.arguments || (self.takes_more && given > self.arguments),
            "this function takes {}{} argument{}, not {given}",
            if self.takes_more { "at least " } else { "" },
            self.arguments,
            if self.arguments == 1 { "" } else { "s" },
        );
        call.work_limit.count(1)?;
        let result = (self.body)(call)?;
        match &result {
            Value::Text(text) => {
                limits::check_text(text.len())?;
                call.work_limit.count_text(text.len())?;
            }
            Value::List(list) => {
                limits::check_items(list.items().len())?;
                call.work_limit.count(list.items().len())?;
            }
            Value::Float(number) => {
                ensure!(
                    number.is_finite(),
                    "a result that is not a finite number is not supported"
                )
            }
            _ => {}
        }
        Ok(result)
    }
}

pub fn find(name: &str) -> Option<&'static Function> {
    static BY_NAME: LazyLock<HashMap<&str, &Function>> = LazyLock::new(|| {
        let functions = TOPICS.into_iter().flatten().chain([&NOT_SUPPORTED]);
        functions
            .flat_map(|function| function.names.split(' ').map(move |name| (name, function)))
            .collect()
    });
    BY_NAME.get(name).copied()
}
