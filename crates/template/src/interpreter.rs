//! Executes a parsed template.
//!
//! Throughout, `dot` is the value of `.` in the template. A snippet is a file that templates can
//! include by its name.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use windlass_hint::{ContextWithHint, hinted};

use crate::functions::Call;
use crate::limits::{self, MAX_CALL_DEPTH, WorkLimit};
use crate::syntax::{Callee, Command, Node, Operand, Pipeline, Template, Term};
use crate::value::Value;
use crate::{File, Options, errors, print};

/// The snippets and `define` blocks that `template` and `include` can call, by name.
pub type Library<'a> = HashMap<&'a str, &'a Template<'a>>;

/// Renders `template` with `values` as its `.`. An error names the file and the line.
pub fn execute<'a>(
    template: &'a Template<'a>,
    library: &'a Library<'a>,
    values: &Value,
    options: &'a Options,
    work_limit: &'a WorkLimit,
) -> Result<String> {
    let mut interpreter = Interpreter {
        library,
        options,
        work_limit,
        output: String::new(),
        variables: Vec::new(),
        depth: 0,
        file: template.file,
        offset: 0,
    };
    match interpreter.template(template, values) {
        Ok(()) => Ok(interpreter.output),
        Err(error) => Err(errors::located(error, interpreter.file, interpreter.offset)),
    }
}

/// How a list of nodes ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Flow {
    Finished,
    Break,
    Continue,
}

/// The state of one rendering. An error leaves every field as it was, so `file` and `offset` then
/// say where it happened.
struct Interpreter<'a> {
    library: &'a Library<'a>,
    options: &'a Options,
    work_limit: &'a WorkLimit,
    output: String,
    /// The variables in scope, innermost last. Their names lack the `$`.
    variables: Vec<(&'a str, Value)>,
    depth: usize,
    file: &'a File,
    /// The byte offset in `file` of the pipeline that was started last.
    offset: usize,
}

impl<'a> Interpreter<'a> {
    fn template(&mut self, template: &'a Template<'a>, dot: &Value) -> Result<()> {
        let callers_variables = std::mem::replace(&mut self.variables, vec![("", dot.clone())]);
        let callers_file = std::mem::replace(&mut self.file, template.file);
        let callers_offset = std::mem::take(&mut self.offset);
        self.nodes(&template.body, dot)?;
        self.variables = callers_variables;
        self.file = callers_file;
        self.offset = callers_offset;
        Ok(())
    }

    fn call_template(&mut self, name: &str, dot: &Value) -> Result<()> {
        let template = *self.library.get(name).context_with_hint(|| {
            hinted(
                format!("there is no snippet or template {name:?}"),
                "name the directory of snippets with --snippets",
            )
        })?;
        self.template(template, dot)
    }

    /// Enters one more level of nesting, and fails past the limit. The caller decrements `depth`
    /// when it leaves the level.
    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        ensure!(
            self.depth <= MAX_CALL_DEPTH,
            hinted(
                format!(
                    "templates and their blocks are nested more than {MAX_CALL_DEPTH} levels deep"
                ),
                "look for a snippet that includes itself"
            )
        );
        self.work_limit.count(1)
    }

    /// Executes a list of nodes. The variables that they declare go out of scope afterwards.
    fn nodes(&mut self, nodes: &'a [Node<'a>], dot: &Value) -> Result<Flow> {
        self.descend()?;
        let outer_variables = self.variables.len();
        let mut flow = Flow::Finished;
        for node in nodes {
            flow = self.node(node, dot)?;
            if flow != Flow::Finished {
                break;
            }
        }
        self.variables.truncate(outer_variables);
        self.depth -= 1;
        Ok(flow)
    }

    fn node(&mut self, node: &'a Node<'a>, dot: &Value) -> Result<Flow> {
        let outer_variables = self.variables.len();
        let flow = match node {
            Node::Text(text) => return self.write(text).map(|()| Flow::Finished),
            Node::Action(pipeline) => return self.action(pipeline, dot).map(|()| Flow::Finished),
            Node::Call { name, pipeline } => {
                let argument = self.pipeline(pipeline, dot)?;
                return self.call_template(name, &argument).map(|()| Flow::Finished);
            }
            Node::Conditional {
                is_with,
                branches,
                otherwise,
            } => self.conditional(*is_with, branches, otherwise, dot)?,
            Node::Range {
                pipeline,
                body,
                otherwise,
            } => self.range(pipeline, body, otherwise, dot)?,
            Node::Break => Flow::Break,
            Node::Continue => Flow::Continue,
        };
        self.variables.truncate(outer_variables);
        Ok(flow)
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.work_limit.count(1)?;
        self.work_limit.count_text(text.len())?;
        limits::check_text(self.output.len() + text.len())?;
        self.output += text;
        Ok(())
    }

    fn action(&mut self, pipeline: &'a Pipeline<'a>, dot: &Value) -> Result<()> {
        match self.pipeline(pipeline, dot)? {
            _ if !pipeline.variables.is_empty() => Ok(()),
            Value::Nil => self.write("<no value>"),
            value => self.write(&print::to_text(&value, self.work_limit)?),
        }
    }

    fn conditional(
        &mut self,
        is_with: bool,
        branches: &'a [(Pipeline<'a>, Vec<Node<'a>>)],
        otherwise: &'a [Node<'a>],
        dot: &Value,
    ) -> Result<Flow> {
        for (condition, body) in branches {
            let value = self.pipeline(condition, dot)?;
            if !value.is_empty() {
                return self.nodes(body, if is_with { &value } else { dot });
            }
        }
        self.nodes(otherwise, dot)
    }

    fn range(
        &mut self,
        pipeline: &'a Pipeline<'a>,
        body: &'a [Node<'a>],
        otherwise: &'a [Node<'a>],
        dot: &Value,
    ) -> Result<Flow> {
        let entries = range_entries(&self.pipeline(pipeline, dot)?, pipeline.variables.len())?;
        self.work_limit.count(entries.len())?;
        if entries.is_empty() {
            // In Go, a `break` in the `else` branch ends only this `range`.
            let flow = self.nodes(otherwise, dot)?;
            return Ok(if flow == Flow::Break {
                Flow::Finished
            } else {
                flow
            });
        }
        for (key, item) in entries {
            if let [key_variable, _] = pipeline.variables[..] {
                *self.variable(key_variable)? = key;
            }
            if let Some(item_variable) = pipeline.variables.last() {
                *self.variable(item_variable)? = item.clone();
            }
            if self.nodes(body, &item)? == Flow::Break {
                break;
            }
        }
        Ok(Flow::Finished)
    }

    fn variable(&mut self, name: &str) -> Result<&mut Value> {
        // The search gets long only in a file with thousands of variables.
        self.work_limit.count(self.variables.len() / 100)?;
        let found = self
            .variables
            .iter_mut()
            .rev()
            .find(|(declared, _)| *declared == name);
        found
            .map(|(_, value)| value)
            .with_context(|| format!("the variable ${name} is not defined"))
    }

    fn pipeline(&mut self, pipeline: &'a Pipeline<'a>, dot: &Value) -> Result<Value> {
        self.offset = pipeline.offset;
        self.descend()?;
        let mut piped = None;
        for command in &pipeline.commands {
            piped = Some(self.command(command, piped, dot)?);
        }
        let value = piped.unwrap_or(Value::Nil);
        for name in &pipeline.variables {
            if pipeline.is_assignment {
                *self.variable(name)? = value.clone();
            } else {
                self.variables.push((name, value.clone()));
            }
        }
        self.depth -= 1;
        Ok(value)
    }

    /// Evaluates one command of a pipeline. `piped` is the result of the command before this one,
    /// and becomes the last argument.
    fn command(
        &mut self,
        command: &'a Command<'a>,
        piped: Option<Value>,
        dot: &Value,
    ) -> Result<Value> {
        let Command { first, arguments } = command;
        if let Term::Function(name, callee) = first.term
            && first.fields.is_empty()
        {
            return self.call(name, callee, arguments, piped, dot);
        }
        if !arguments.is_empty() || piped.is_some() {
            return Err(not_a_function(first));
        }
        self.operand(first, dot)
    }

    fn operand(&mut self, operand: &'a Operand<'a>, dot: &Value) -> Result<Value> {
        self.work_limit.count(1 + operand.fields.len())?;
        let value = match &operand.term {
            Term::Dot => dot.clone(),
            Term::Variable(name) => self.variable(name)?.clone(),
            Term::Literal(value) => value.clone(),
            Term::Function(name, callee) => self.call(name, *callee, &[], None, dot)?,
            Term::Parenthesized(pipeline) => self.pipeline(pipeline, dot)?,
        };
        operand
            .fields
            .iter()
            .try_fold(value, |value, name| self.field(&value, name))
    }

    fn field(&self, value: &Value, name: &str) -> Result<Value> {
        let found = match value {
            Value::Nil => None,
            Value::Map(map) => map.get(name),
            Value::Version(version) => return version.field(name),
            _ => bail!(
                "the field {name} is not supported on {}",
                value.description()
            ),
        };
        ensure!(
            found.is_some() || !self.options.fail_on_missing,
            hinted(
                format!("the values have no key {name}"),
                "set it, or add --fail-on-missing=false"
            )
        );
        Ok(found.unwrap_or(Value::Nil))
    }

    fn call(
        &mut self,
        name: &str,
        callee: Callee,
        operands: &'a [Operand<'a>],
        piped: Option<Value>,
        dot: &Value,
    ) -> Result<Value> {
        let mut arguments = Vec::new();
        for operand in operands {
            let argument = self.operand(operand, dot)?;
            match callee {
                Callee::And if argument.is_empty() => return Ok(argument),
                Callee::Or if !argument.is_empty() => return Ok(argument),
                _ => arguments.push(argument),
            }
        }
        arguments.extend(piped);
        match callee {
            Callee::And | Callee::Or => arguments
                .pop()
                .with_context(|| format!("{name} needs an argument")),
            Callee::Include => self.include(&arguments),
            Callee::Function(function) => function
                .call(&Call {
                    arguments: &arguments,
                    work_limit: self.work_limit,
                    options: self.options,
                })
                .map_err(|error| errors::prefixed(name, &error)),
        }
    }

    fn include(&mut self, arguments: &[Value]) -> Result<Value> {
        let [Value::Text(name), dot] = arguments else {
            bail!("include takes a snippet's name and its values")
        };
        let callers_output = std::mem::take(&mut self.output);
        self.call_template(name, dot)?;
        Ok(std::mem::replace(&mut self.output, callers_output).into())
    }
}

/// Returns the keys and items that a `range` visits. `variables` is how many variables the `range`
/// declares.
fn range_entries(value: &Value, variables: usize) -> Result<Vec<(Value, Value)>> {
    Ok(match value {
        Value::Nil => Vec::new(),
        Value::List(list) => (0..)
            .map(Value::Int)
            .zip(list.items().iter().cloned())
            .collect(),
        Value::Map(map) => map
            .to_vec()
            .into_iter()
            .map(|(key, item)| (Value::Text(key), item))
            .collect(),
        _ => {
            let count = value
                .as_integer()
                .with_context(|| format!("range can't go over {}", value.description()))?;
            ensure!(variables < 2, "a range over a number has only one variable");
            limits::check_items(usize::try_from(count).unwrap_or(0))?;
            let with_type_of_count = if matches!(value, Value::Int64(_)) {
                Value::Int64
            } else {
                Value::Int
            };
            (0..count)
                .map(|number| (Value::Nil, with_type_of_count(number)))
                .collect()
        }
    })
}

fn not_a_function(operand: &Operand) -> anyhow::Error {
    match operand.fields.last() {
        Some(name) => anyhow!(".{name} is given arguments, but methods are not supported"),
        None => anyhow!("only a function takes arguments, or can follow a |"),
    }
}
