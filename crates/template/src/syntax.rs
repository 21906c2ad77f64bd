//! The syntax tree of a parsed template.

use crate::File;
use crate::functions::Function;
use crate::value::Value;

/// The text of a file outside its `define` blocks, or one of those blocks.
pub struct Template<'a> {
    pub file: &'a File,
    pub body: Vec<Node<'a>>,
}

impl Template<'_> {
    /// Whether the template has only whitespace. A blank template does not replace another of the
    /// same name.
    pub fn is_blank(&self) -> bool {
        self.body
            .iter()
            .all(|node| matches!(node, Node::Text(text) if text.trim().is_empty()))
    }
}

pub enum Node<'a> {
    Text(&'a str),
    Action(Pipeline<'a>),
    /// An `if` or a `with`, and its `else if` or `else with` branches.
    Conditional {
        is_with: bool,
        branches: Vec<(Pipeline<'a>, Vec<Node<'a>>)>,
        otherwise: Vec<Node<'a>>,
    },
    Range {
        pipeline: Pipeline<'a>,
        body: Vec<Node<'a>>,
        otherwise: Vec<Node<'a>>,
    },
    /// A `template` action, or the place of a `block`.
    Call {
        name: String,
        pipeline: Pipeline<'a>,
    },
    Break,
    Continue,
}

/// A chain of commands with the variables that it sets, such as `$name := .name | trim | upper`.
pub struct Pipeline<'a> {
    /// Where the pipeline starts in its file, in bytes.
    pub offset: usize,
    pub variables: Vec<&'a str>,
    /// Whether it uses `=`, which assigns to existing variables, rather than `:=`.
    pub is_assignment: bool,
    pub commands: Vec<Command<'a>>,
}

pub struct Command<'a> {
    pub first: Operand<'a>,
    pub arguments: Vec<Operand<'a>>,
}

/// A term with the fields that follow it, such as `$group.size.min`.
pub struct Operand<'a> {
    pub term: Term<'a>,
    pub fields: Vec<&'a str>,
}

pub enum Term<'a> {
    Dot,
    Variable(&'a str),
    Literal(Value),
    Function(&'a str, Callee),
    Parenthesized(Pipeline<'a>),
}

/// What a function's name refers to. The interpreter carries out three functions itself, because
/// they decide what else is evaluated.
#[derive(Clone, Copy)]
pub enum Callee {
    And,
    Or,
    Include,
    Function(&'static Function),
}
