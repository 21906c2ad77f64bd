//! Parses the language of Go's `text/template`.
//!
//! An action is the text between `{{` and `}}`. The methods named `take...` consume input, and
//! those named `is_at...` only look at it.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use windlass_hint::hinted;

use crate::errors::located;
use crate::limits::MAX_NESTING;
use crate::syntax::{Callee, Command, Node, Operand, Pipeline, Template, Term};
use crate::value::Value;
use crate::{File, functions, literals};

const SPACES: [char; 4] = [' ', '\t', '\r', '\n'];

pub struct Parsed<'a> {
    pub template: Template<'a>,
    /// The file's `define` and `block` templates, by name.
    pub definitions: HashMap<String, Template<'a>>,
}

pub fn parse(file: &File) -> Result<Parsed<'_>> {
    let mut parser = Parser {
        file,
        rest: &file.1,
        depth: 0,
        is_in_range: false,
        definitions: HashMap::new(),
    };
    match parser.whole_file() {
        Ok(body) => Ok(Parsed {
            template: Template { file, body },
            definitions: parser.definitions,
        }),
        Err(error) => Err(located(error, file, parser.offset())),
    }
}

/// What ended a list of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Terminator {
    EndOfFile,
    End,
    /// An `else`, of which only the keyword has been read.
    Else,
}

struct Parser<'a> {
    file: &'a File,
    /// The part of the file that has not been parsed yet.
    rest: &'a str,
    depth: usize,
    is_in_range: bool,
    definitions: HashMap<String, Template<'a>>,
}

impl<'a> Parser<'a> {
    fn whole_file(&mut self) -> Result<Vec<Node<'a>>> {
        let (nodes, terminator) = self.nodes()?;
        ensure!(
            terminator == Terminator::EndOfFile,
            "this `end` or `else` belongs to no `if`, `with` or `range`"
        );
        Ok(nodes)
    }

    fn nodes(&mut self) -> Result<(Vec<Node<'a>>, Terminator)> {
        let mut nodes = Vec::new();
        loop {
            let Some((text, action)) = self.rest.split_once("{{") else {
                nodes.push(Node::Text(std::mem::take(&mut self.rest)));
                return Ok((nodes, Terminator::EndOfFile));
            };
            let after_trim_marker = action
                .strip_prefix('-')
                .and_then(|rest| rest.strip_prefix(SPACES));
            nodes.push(Node::Text(if after_trim_marker.is_some() {
                text.trim_end_matches(SPACES)
            } else {
                text
            }));
            self.rest = after_trim_marker.unwrap_or(action);
            if self.take("/*") {
                self.rest = self
                    .rest
                    .split_once("*/")
                    .context("this comment is not closed")?
                    .1;
                self.close_action()?;
            } else if self.take_keyword("end") {
                self.close_action()?;
                return Ok((nodes, Terminator::End));
            } else if self.take_keyword("else") {
                return Ok((nodes, Terminator::Else));
            } else if self.take_keyword("define") {
                ensure!(self.depth == 0, "`define` can't be inside another block");
                let name = self.template_name()?;
                self.close_action()?;
                self.definition(name)?;
            } else {
                nodes.push(self.action()?);
            }
        }
    }

    fn action(&mut self) -> Result<Node<'a>> {
        if self.take_keyword("if") {
            self.conditional("if")
        } else if self.take_keyword("with") {
            self.conditional("with")
        } else if self.take_keyword("range") {
            self.range()
        } else if self.take_keyword("template") {
            let name = self.template_name()?;
            let pipeline = self.pipeline(1)?;
            self.close_action()?;
            Ok(Node::Call { name, pipeline })
        } else if self.take_keyword("block") {
            let name = self.template_name()?;
            let pipeline = self.rest_of_action(1)?;
            self.definition(name.clone())?;
            Ok(Node::Call { name, pipeline })
        } else if self.take_keyword("break") {
            self.loop_control(Node::Break)
        } else if self.take_keyword("continue") {
            self.loop_control(Node::Continue)
        } else {
            self.rest_of_action(1).map(Node::Action)
        }
    }

    fn conditional(&mut self, keyword: &str) -> Result<Node<'a>> {
        let mut branches = Vec::new();
        let otherwise = loop {
            let pipeline = self.rest_of_action(1)?;
            let (body, terminator) = self.body(keyword)?;
            branches.push((pipeline, body));
            if terminator == Terminator::End || !self.take_keyword(keyword) {
                break self.otherwise(keyword, terminator)?;
            }
        };
        Ok(Node::Conditional {
            is_with: keyword == "with",
            branches,
            otherwise,
        })
    }

    fn range(&mut self) -> Result<Node<'a>> {
        let pipeline = self.rest_of_action(2)?;
        let was_in_range = std::mem::replace(&mut self.is_in_range, true);
        let (body, terminator) = self.body("range")?;
        self.is_in_range = was_in_range;
        Ok(Node::Range {
            pipeline,
            body,
            otherwise: self.otherwise("range", terminator)?,
        })
    }

    fn loop_control(&mut self, node: Node<'a>) -> Result<Node<'a>> {
        ensure!(
            self.is_in_range,
            "`break` and `continue` must be inside a `range`"
        );
        self.close_action()?;
        Ok(node)
    }

    /// Parses the body of a `define` or a `block`, and stores it under `name`.
    fn definition(&mut self, name: String) -> Result<()> {
        let was_in_range = std::mem::replace(&mut self.is_in_range, false);
        let template = Template {
            file: self.file,
            body: self.last_body("define")?,
        };
        self.is_in_range = was_in_range;
        if self.definitions.get(&name).is_none_or(Template::is_blank) {
            self.definitions.insert(name, template);
        } else {
            ensure!(
                template.is_blank(),
                "the template {name:?} is defined twice"
            );
        }
        Ok(())
    }

    /// Parses the nodes up to the next `else` or `end`.
    fn body(&mut self, keyword: &str) -> Result<(Vec<Node<'a>>, Terminator)> {
        let start = self.rest;
        let (nodes, terminator) = self.nested(Self::nodes)?;
        if terminator == Terminator::EndOfFile {
            self.rest = start;
            bail!("this `{keyword}` has no `end`");
        }
        Ok((nodes, terminator))
    }

    /// Parses the nodes up to an `end`, where no `else` may come.
    fn last_body(&mut self, keyword: &str) -> Result<Vec<Node<'a>>> {
        let (nodes, terminator) = self.body(keyword)?;
        ensure!(
            terminator == Terminator::End,
            "expected the `end` of a `{keyword}`, not `else`"
        );
        Ok(nodes)
    }

    /// Parses the `else` branch, if `terminator` says that there is one.
    fn otherwise(&mut self, keyword: &str, terminator: Terminator) -> Result<Vec<Node<'a>>> {
        if terminator == Terminator::End {
            return Ok(Vec::new());
        }
        self.close_action()?;
        self.last_body(keyword)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        ensure!(
            self.depth <= MAX_NESTING,
            "parentheses and blocks are nested more than {MAX_NESTING} levels deep"
        );
        let parsed = parse(self)?;
        self.depth -= 1;
        Ok(parsed)
    }

    fn template_name(&mut self) -> Result<String> {
        self.skip_spaces();
        self.string()?
            .context("expected the name of a template, in quotes")
    }

    /// Parses a pipeline that may declare up to `max_variables` variables, and the `}}` after it.
    fn rest_of_action(&mut self, max_variables: usize) -> Result<Pipeline<'a>> {
        let pipeline = self.pipeline(max_variables)?;
        ensure!(!pipeline.commands.is_empty(), "this action needs a value");
        self.close_action()?;
        Ok(pipeline)
    }

    fn close_action(&mut self) -> Result<()> {
        let has_space = self.skip_spaces();
        if has_space && self.take("-}}") {
            self.skip_spaces();
        } else if !self.take("}}") {
            return Err(self.unexpected());
        }
        Ok(())
    }

    fn pipeline(&mut self, max_variables: usize) -> Result<Pipeline<'a>> {
        let mut pipeline = Pipeline {
            offset: self.offset(),
            variables: Vec::new(),
            is_assignment: false,
            commands: Vec::new(),
        };
        self.declaration(&mut pipeline);
        ensure!(
            pipeline.variables.len() <= max_variables,
            "this action declares too many variables"
        );
        while !self.is_at_end_of_pipeline() {
            pipeline.commands.push(self.command()?);
            if !self.is_at_end_of_pipeline() {
                self.skip_spaces();
                self.take("|");
            }
        }
        Ok(pipeline)
    }

    /// Reads `$a :=`, `$a =` or `$a, $b :=`, if that comes next.
    fn declaration(&mut self, pipeline: &mut Pipeline<'a>) {
        let start = self.rest;
        let mut variables = Vec::new();
        self.skip_spaces();
        while self.take("$") {
            variables.push(self.word());
            self.skip_spaces();
            pipeline.is_assignment = self.take("=");
            if pipeline.is_assignment || self.take(":=") {
                pipeline.variables = variables;
                return;
            }
            if !self.take(",") {
                break;
            }
            self.skip_spaces();
        }
        self.rest = start;
    }

    fn command(&mut self) -> Result<Command<'a>> {
        self.skip_spaces();
        let mut command = Command {
            first: self.operand()?,
            arguments: Vec::new(),
        };
        while !self.is_at_end_of_pipeline()
            && !self.rest.trim_start_matches(SPACES).starts_with('|')
        {
            if !self.skip_spaces() {
                return Err(self.unexpected());
            }
            command.arguments.push(self.operand()?);
        }
        Ok(command)
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        let term = if self.is_at_field() {
            Term::Dot
        } else {
            self.term()?
        };
        let mut fields = Vec::new();
        while self.is_at_field() && self.take(".") {
            fields.push(self.word());
        }
        ensure!(
            fields.is_empty() || !self.rest.starts_with('-'),
            hinted(
                "a field's name can't have a dash",
                "look the key up with the function `index`"
            )
        );
        Ok(Operand { term, fields })
    }

    fn term(&mut self) -> Result<Term<'a>> {
        if self.take("(") {
            let pipeline = self.nested(|parser| parser.pipeline(1))?;
            self.skip_spaces();
            ensure!(self.take(")"), "a parenthesis is not closed");
            ensure!(!pipeline.commands.is_empty(), "these parentheses are empty");
            return Ok(Term::Parenthesized(pipeline));
        }
        if self.take("$") {
            return Ok(Term::Variable(self.word()));
        }
        if let Some(literal) = self.literal()? {
            return Ok(Term::Literal(literal));
        }
        if self.take(".") {
            return Ok(Term::Dot);
        }
        Ok(match self.word() {
            "" => return Err(self.unexpected()),
            "true" => Term::Literal(true.into()),
            "false" => Term::Literal(false.into()),
            "nil" => Term::Literal(Value::Nil),
            name @ "and" => Term::Function(name, Callee::And),
            name @ "or" => Term::Function(name, Callee::Or),
            name @ "include" => Term::Function(name, Callee::Include),
            name => {
                let function = functions::find(name)
                    .with_context(|| format!("there is no function {name}"))?;
                Term::Function(name, Callee::Function(function))
            }
        })
    }

    /// Parses a string, a character or a number, if one comes next.
    fn literal(&mut self) -> Result<Option<Value>> {
        if let Some(text) = self.string()? {
            return Ok(Some(text.into()));
        }
        if self.take("'") {
            let (text, rest) = literals::quoted(self.rest, '\'')?;
            self.rest = rest;
            let character = text
                .parse::<char>()
                .ok()
                .context("single quotes hold one character; a string needs double quotes")?;
            return Ok(Some(Value::Int(u32::from(character).into())));
        }
        let digits = self.rest.strip_prefix(['+', '-']).unwrap_or(self.rest);
        if !digits
            .strip_prefix('.')
            .unwrap_or(digits)
            .starts_with(|next: char| next.is_ascii_digit())
        {
            return Ok(None);
        }
        let number = self.take_while(|next| next.is_ascii_alphanumeric() || "+-._".contains(next));
        literals::number(number)
            .with_context(|| format!("the number {number} is malformed, or too large"))
            .map(Some)
    }

    fn string(&mut self) -> Result<Option<String>> {
        let (text, rest) = if self.take("\"") {
            literals::quoted(self.rest, '"')?
        } else if self.take("`") {
            let (text, rest) = self
                .rest
                .split_once('`')
                .context("a backquote is not closed")?;
            (text.replace('\r', ""), rest)
        } else {
            return Ok(None);
        };
        self.rest = rest;
        Ok(Some(text))
    }

    fn is_at_field(&self) -> bool {
        self.rest
            .strip_prefix('.')
            .is_some_and(|name| name.starts_with(|next: char| next.is_alphabetic() || next == '_'))
    }

    fn is_at_end_of_pipeline(&self) -> bool {
        let next = self.rest.trim_start_matches(SPACES);
        ["}}", "-}}", ")"].iter().any(|end| next.starts_with(end))
    }

    fn take_keyword(&mut self, keyword: &str) -> bool {
        let start = self.rest;
        self.skip_spaces();
        let is_keyword = self.word() == keyword;
        if !is_keyword {
            self.rest = start;
        }
        is_keyword
    }

    fn word(&mut self) -> &'a str {
        self.take_while(|next| next.is_alphanumeric() || next == '_')
    }

    /// Skips whitespace, and returns whether there was any.
    fn skip_spaces(&mut self) -> bool {
        !self.take_while(|next| SPACES.contains(&next)).is_empty()
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(
            self.rest
                .find(|next| !is_wanted(next))
                .unwrap_or(self.rest.len()),
        );
        self.rest = rest;
        taken
    }

    fn take(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn offset(&self) -> usize {
        self.file.1.len() - self.rest.len()
    }

    fn unexpected(&self) -> anyhow::Error {
        match self.rest.chars().next() {
            Some(next) => anyhow!("unexpected {next:?} in this action"),
            None => anyhow!("an action is not closed with }}}}"),
        }
    }
}
