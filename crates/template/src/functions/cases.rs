//! sprig's functions that change the case of letters and the separators between words.

use super::Function;
use super::text::ascii;

pub const FUNCTIONS: &[Function] = &[
    Function::new("upper", 1, |call| {
        Ok(call.text(0)?.chars().map(upper).collect::<String>().into())
    }),
    Function::new("lower", 1, |call| {
        Ok(call.text(0)?.chars().map(lower).collect::<String>().into())
    }),
    Function::new("title", 1, |call| {
        Ok(change_first_letters(call.text(0)?, separates_title_words, title).into())
    }),
    Function::new("untitle", 1, |call| {
        Ok(change_first_letters(call.text(0)?, char::is_whitespace, lower).into())
    }),
    Function::new("swapcase", 1, |call| {
        let swap = |letter: char| {
            if letter.is_uppercase() {
                lower(letter)
            } else {
                upper(letter)
            }
        };
        Ok(ascii(call, 0)?.chars().map(swap).collect::<String>().into())
    }),
    Function::new("camelcase", 1, |call| {
        Ok(pascal_case(ascii(call, 0)?).into())
    }),
    Function::new("snakecase", 1, |call| {
        Ok(join_words(ascii(call, 0)?, '_').into())
    }),
    Function::new("kebabcase", 1, |call| {
        Ok(join_words(ascii(call, 0)?, '-').into())
    }),
];

/// Returns a letter in upper case. Go never turns one letter into several, so `ß` stays.
fn upper(letter: char) -> char {
    let mut capitals = letter.to_uppercase();
    if capitals.len() == 1 {
        capitals.next().unwrap_or(letter)
    } else {
        letter
    }
}

/// Returns a letter in title case, which Rust lacks. Title case differs from upper case only for
/// four digraphs, and for Georgian, whose letters stay as they are.
fn title(letter: char) -> char {
    match letter {
        'Ǆ'..='ǆ' => 'ǅ',
        'Ǉ'..='ǉ' => 'ǈ',
        'Ǌ'..='ǌ' => 'ǋ',
        'Ǳ'..='ǳ' => 'ǲ',
        '\u{10d0}'..='\u{10ff}' => letter,
        _ => upper(letter),
    }
}

fn lower(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

fn separates_title_words(character: char) -> bool {
    if character.is_ascii() {
        !character.is_ascii_alphanumeric() && character != '_'
    } else {
        character.is_whitespace()
    }
}

fn change_first_letters(
    text: &str,
    is_separator: fn(char) -> bool,
    change: fn(char) -> char,
) -> String {
    let previous_characters = std::iter::once(' ').chain(text.chars());
    let changed = |(character, previous)| {
        if is_separator(previous) {
            change(character)
        } else {
            character
        }
    };
    text.chars().zip(previous_characters).map(changed).collect()
}

fn is_word_separator(character: char) -> bool {
    character == '-' || character == '_' || character.is_whitespace()
}

/// Implements sprig's `camelcase`. It drops the one separator before each later word, capitalises
/// the word, and lowers the capitals that directly follow its first letter.
fn pascal_case(text: &str) -> String {
    let words = text.trim_start_matches(is_word_separator);
    let mut output = text[..text.len() - words.len()].to_owned();
    if words.is_empty() {
        // sprig repeats the last character of a text that has only separators.
        output.extend(text.chars().last());
    }
    let mut starts_word = true;
    let mut is_in_leading_capitals = false;
    for (index, character) in words.char_indices() {
        if is_word_separator(character) {
            let is_before_word = words[index + 1..].starts_with(|next| !is_word_separator(next));
            if !is_before_word {
                output.push(character);
            }
            starts_word = true;
        } else {
            is_in_leading_capitals =
                character.is_uppercase() && (starts_word || is_in_leading_capitals);
            output.push(match character {
                _ if starts_word => upper(character),
                _ if is_in_leading_capitals => lower(character),
                _ => character,
            });
            starts_word = false;
        }
    }
    output
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Word {
    Capitalised,
    Lowercase,
    Number,
    Separator,
    Punctuation,
    Symbol,
}

/// Whether an ASCII character is punctuation in Unicode's terms. `_` and `-` are, and symbols such
/// as `$` and `+` are not.
fn is_punctuation(character: char) -> bool {
    character.is_ascii_punctuation() && !"$+<=>^`|~".contains(character)
}

/// Returns the kind and length of the first word of a non-empty ASCII text. `HTTPServer` starts
/// with the word `HTTP`.
fn first_word(text: &str) -> (Word, usize) {
    let run = |from: usize, belongs: fn(char) -> bool| {
        text.len() - text[from..].trim_start_matches(belongs).len()
    };
    match char::from(text.as_bytes()[0]) {
        first if is_word_separator(first) => (Word::Separator, run(0, is_word_separator)),
        first if is_punctuation(first) => (Word::Punctuation, run(0, is_punctuation)),
        'A'..='Z' => {
            let capitals = run(0, char::is_uppercase);
            let end = run(capitals, char::is_lowercase);
            (
                Word::Capitalised,
                if capitals > 1 && end > capitals {
                    capitals - 1
                } else {
                    end
                },
            )
        }
        'a'..='z' => (Word::Lowercase, run(0, char::is_lowercase)),
        '0'..='9' => (Word::Number, run(0, char::is_numeric)),
        _ => (
            Word::Symbol,
            run(0, |next| {
                !is_word_separator(next) && !next.is_alphanumeric() && !is_punctuation(next)
            }),
        ),
    }
}

/// Lowers the words and joins them with `separator`. A number attaches to the lowercase letters
/// after it, or else to the word before it: `http_2xx`, but `http2_server`.
fn join_words(text: &str, separator: char) -> String {
    let mut words = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let (kind, length) = first_word(rest);
        words.push((kind, &rest[..length]));
        rest = &rest[length..];
    }

    let mut output = String::new();
    let mut previous = Word::Separator;
    for (index, (kind, word)) in words.iter().copied().enumerate() {
        let is_before_lowercase = words
            .get(index + 1)
            .is_some_and(|(next, _)| *next == Word::Lowercase);
        let needs_separator = match (previous, kind) {
            (Word::Separator | Word::Punctuation, _) | (_, Word::Separator | Word::Punctuation) => {
                false
            }
            (Word::Number, Word::Lowercase | Word::Number) => false,
            (_, Word::Number) => is_before_lowercase,
            _ => true,
        };
        if needs_separator {
            output.push(separator);
        }
        output.extend(word.chars().map(|character| {
            if kind == Word::Separator {
                separator
            } else {
                lower(character)
            }
        }));
        // Letters that joined a number count as part of it.
        if previous != Word::Number || kind != Word::Lowercase {
            previous = kind;
        }
    }
    output
}
