//! The files in `cases` have a template on one line, and on the next what kOps' engine (Go 1.26,
//! sprig 3.3.0) renders for it with `cases/values.yaml`: a JSON string, or the word `error`.

use windlass_hint::Hinted;
use windlass_spec::catalog::Channel;
use windlass_template::{File, Options, Values, render};

fn file(name: &str, text: &str) -> File {
    (name.to_owned(), text.to_owned())
}

fn options() -> Options {
    Options {
        fail_on_missing: true,
        format_yaml: false,
        channel: Channel::built_in(&Default::default(), windlass_spec::Platform::Aws),
        environment: [("REGION".to_owned(), "eu".to_owned())].into(),
        now: jiff::Timestamp::from_second(1_700_000_000)
            .unwrap()
            .to_zoned(jiff::tz::TimeZone::UTC),
    }
}

fn values(text: &str) -> Result<Values, String> {
    Values::from_files(&[file("values.yaml", text)]).map_err(|error| format!("{error:#}"))
}

fn render_with(template: &str, values: &Values, options: Options) -> Result<String, String> {
    let snippets = [
        file("parts/size.yaml", "min: {{ .min }}\nmax: {{ .max }}"),
        file(
            "parts/helpers",
            r#"{{ define "from-snippet" }}[{{ . }}]{{ end }}"#,
        ),
        file("parts/loop", r#"{{ include "loop" . }}"#),
    ];
    render(&[file("main", template)], &snippets, values, options)
        .map_err(|error| with_hints(&error))
}

/// Formats an error with each of its hints on a line, as the terminal does.
fn with_hints(error: &anyhow::Error) -> String {
    let mut text = format!("{error:#}");
    for hint in error.downcast_ref().map_or(&[][..], Hinted::hints) {
        text += &format!("\nhint: {hint}");
    }
    text
}

fn rendered(template: &str) -> Result<String, String> {
    render_with(
        template,
        &values(include_str!("cases/values.yaml"))?,
        options(),
    )
}

fn assert_same_as_kops(cases: &str) {
    let mut differences = Vec::new();
    for case in cases.trim_end().split("\n\n") {
        let (template, expected) = case.split_once('\n').unwrap();
        let expected =
            (expected != "error").then(|| serde_json::from_str::<String>(expected).unwrap());
        let actual = rendered(template);
        if actual.as_ref().ok() != expected.as_ref() {
            differences.push(format!(
                "{template}\n  kOps: {expected:?}\n  here: {actual:?}"
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[track_caller]
fn assert_fails(template: &str, message: &str) {
    let start: String = template.chars().take(100).collect();
    let Err(error) = rendered(template) else {
        panic!("{start} did not fail")
    };
    assert!(error.contains(message), "{start} failed with: {error}");
}

#[test]
fn the_language_is_that_of_go() {
    assert_same_as_kops(include_str!("cases/language.txt"));
}

#[test]
fn text_functions_agree_with_kops() {
    assert_same_as_kops(include_str!("cases/text.txt"));
}

#[test]
fn lists_and_mappings_agree_with_kops() {
    assert_same_as_kops(include_str!("cases/collections.txt"));
}

#[test]
fn arithmetic_agrees_with_kops() {
    assert_same_as_kops(include_str!("cases/numbers.txt"));
}

#[test]
fn encodings_versions_and_dates_agree_with_kops() {
    assert_same_as_kops(include_str!("cases/formats.txt"));
}

#[test]
fn some_templates_work_that_fail_in_kops() {
    let cases = [
        (
            r#"{{ eq .count 5 }} {{ gt .count 3 }} {{ until .count }} {{ printf "%d" .million }}"#,
            "true true [0 1 2 3 4] 1000000",
        ),
        (
            "{{ toYaml .group }}|{{ toYaml .account }}",
            "role: Node\nsize:\n  max: 3\n  min: 1|123456789012",
        ),
        (r#"{{ (fromYaml "a: [1, yes]").a }}"#, "[1 true]"),
        ("{{ (semver .version).Minor }}", "34"),
    ];
    for (template, expected) in cases {
        assert_eq!(rendered(template).as_deref(), Ok(expected));
    }
}

#[test]
fn now_is_the_time_that_was_given() {
    assert_eq!(
        rendered(r#"{{ now | date "2006-01-02" }} {{ now | unixEpoch }}"#).unwrap(),
        "2023-11-14 1700000000"
    );
}

#[test]
fn what_would_be_garbage_is_an_error() {
    let cases = [
        (
            r#"{{ genCA "ca" 365 }}"#,
            "genCA: this function is not supported",
        ),
        (
            r#"{{ printf "%d" "a" }}"#,
            "%d is not supported for a value of type string",
        ),
        (r#"{{ printf "%s %s" "a" }}"#, "needs more arguments"),
        (r#"{{ printf "%s" "a" "b" }}"#, "uses 1 of its 2 arguments"),
        (r#"{{ b64dec "!" }}"#, "can't be decoded"),
        (r#"{{ b64dec "/w==" }}"#, "not supported"),
        (r#"{{ trunc 1 "é" }}"#, "cut a character in two"),
        (
            r#"{{ regexMatch "(" "a" }}"#,
            "invalid or not supported: unclosed group",
        ),
        (r#"{{ date "05.000" now }}"#, "not supported"),
        ("{{ now }}", "not supported"),
    ];
    for (template, message) in cases {
        assert_fails(template, message);
    }
}

#[test]
fn an_error_names_the_file_and_the_line_but_no_value() {
    let cases = [
        (
            "\n{{ .other }}",
            "main:2: the values have no key other\nhint: ",
        ),
        ("\n\n{{ if .name }}\n\n", "main:3: this `if` has no `end`"),
        (
            "{{ include \"size.yaml\" (dict \"min\" 1) }}",
            "parts/size.yaml:2: the values have no key max",
        ),
        (
            "{{ include \"size.yaml\" .group.size }}\n\n{{ upper .count }}",
            "main:3: upper: argument 1 must be a string",
        ),
        (
            "{{ first .password }}",
            "argument 1 must be a list, not a string",
        ),
    ];
    for (template, message) in cases {
        assert_fails(template, message);
        assert!(!rendered(template).unwrap_err().contains("a\"b"));
    }
}

#[test]
fn a_missing_key_can_be_allowed() {
    let options = Options {
        fail_on_missing: false,
        ..options()
    };
    let template =
        r#"{{ .a }} {{ .a.b }} {{ .a | default 1 }} [{{ quote .a }}] {{ if .a }}x{{ end }}"#;
    assert_eq!(
        render_with(template, &values("").unwrap(), options).unwrap(),
        "<no value> <no value> 1 [] "
    );
}

#[test]
fn deep_nesting_of_every_kind_is_refused() {
    let nested = |open: &str, close: &str, depth: usize| {
        format!("{}1{}", open.repeat(depth), close.repeat(depth))
    };
    assert_eq!(
        rendered(&format!("{{{{ {} }}}}", nested("(", ")", 100))).unwrap(),
        "1"
    );
    assert_fails(
        &format!("{{{{ {} }}}}", nested("(", ")", 100_000)),
        "nested more than 100 levels",
    );
    for open in [
        "{{ if 1 }}",
        "{{ with 1 }}",
        "{{ range 1 }}",
        "{{ if 0 }}{{ else }}",
        "{{ block \"a\" 1 }}",
    ] {
        assert_fails(
            &nested(open, "{{ end }}", 100_000),
            "nested more than 100 levels",
        );
    }
    assert_fails(r#"{{ include "loop" . }}"#, "nested more than 300 levels");
    assert_fails(
        r#"{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}"#,
        "nested more than 300 levels",
    );
    let in_calls = nested("(list ", ")", 90).replace('1', r#"(include "a" .)"#);
    assert_fails(
        &format!(r#"{{{{ block "a" . }}}}{{{{ {in_calls} }}}}{{{{ end }}}}"#),
        "nested more than 300 levels",
    );

    let deep_list = "{{ $v := list }}{{ range 50000 }}{{ $v = list $v }}{{ end }}";
    let cycle = r#"{{ $v := dict }}{{ $_ := set $v "self" $v }}"#;
    for action in [
        "{{ $v }}",
        "{{ toJson $v }}",
        "{{ deepCopy $v }}",
        "{{ deepEqual $v $v }}",
        "{{ printf \"%v\" $v }}",
    ] {
        assert_fails(&format!("{cycle}{action}"), "contains itself");
    }
    assert_fails(&format!("{cycle}{{{{ merge $v $v }}}}"), "contains itself");
    assert_fails(
        &format!("{deep_list}{{{{ $v }}}}"),
        "nested more than 100 levels",
    );
    assert_fails(r#"{{ repeat 100000 "[" | fromJson }}"#, "nested too deeply");
    assert_fails(
        r#"{{ repeat 100000 "[" | fromYaml }}"#,
        "nested more than 64 levels",
    );
    assert_fails(
        r#"{{ regexMatch (repeat 100000 "(") "" }}"#,
        "invalid or not supported",
    );

    for text in [
        format!("a: {}", nested("[", "]", 100_000)),
        "- ".repeat(100_000),
    ] {
        assert!(
            values(&text)
                .unwrap_err()
                .contains("nested more than 64 levels")
        );
    }
    for path in [
        "a.".repeat(100_000) + "a",
        "a".to_owned() + &"[0]".repeat(100_000),
    ] {
        let error = values("")
            .unwrap()
            .set(&format!("{path}=1"), false)
            .unwrap_err();
        assert!(
            error.to_string().contains("nested more than 32 levels"),
            "{error}"
        );
    }
}

#[test]
fn long_chains_are_not_nesting() {
    let branches = "{{ else if 0 }}".repeat(10_000);
    assert_eq!(
        rendered(&format!(
            "{{{{ if 0 }}}}{branches}{{{{ else }}}}last{{{{ end }}}}"
        ))
        .unwrap(),
        "last"
    );
    assert_eq!(
        rendered(&format!("{{{{ 0 {} }}}}", "| add1".repeat(10_000))).unwrap(),
        "10000"
    );
}

#[test]
fn runaway_sizes_are_refused() {
    let too_many_items = [
        "{{ until 9223372036854775807 }}",
        "{{ untilStep 0 -9223372036854775807 -1 }}",
        "{{ seq 9223372036854775807 }}",
        "{{ range 9223372036854775807 }}{{ end }}",
        r#"{{ repeat 200000 "a" | splitList "" }}"#,
        "{{ $l := list 1 }}{{ range 99 }}{{ $l = concat $l $l }}{{ end }}",
    ];
    too_many_items
        .iter()
        .for_each(|template| assert_fails(template, "limit of 100000 items"));

    let too_much_text = [
        r#"{{ repeat 9223372036854775807 "ab" }}"#,
        r#"{{ indent 9223372036854775807 "a\nb" }}"#,
        r#"{{ nindent 9223372036854775807 "a" }}"#,
        r#"{{ $t := repeat 100000 "a" }}{{ replace "a" $t $t }}"#,
        r#"{{ $t := repeat 100000 "a" }}{{ regexReplaceAllLiteral "a" $t $t }}"#,
        r#"{{ $t := repeat 100000 "a" }}{{ join $t (until 100000) }}"#,
        r#"{{ $t := repeat 100000 "a" }}{{ range 100000 }}{{ $t }}{{ end }}"#,
        r#"{{ $t := "a" }}{{ range 99 }}{{ $t = cat $t $t }}{{ end }}"#,
    ];
    too_much_text
        .iter()
        .for_each(|template| assert_fails(template, "limit of 32 MiB"));
    assert_fails(r#"{{ printf "%999999999d" 1 }}"#, "limit of 60000");

    let too_many_steps = [
        "{{ range 100000 }}{{ range 100000 }}{{ break }}{{ end }}{{ end }}",
        "{{ $l := list }}{{ range 60 }}{{ $l = list $l $l }}{{ end }}{{ $l }}",
    ];
    too_many_steps
        .iter()
        .for_each(|template| assert_fails(template, "limit of 5000000 steps"));

    let doubling_aliases: String = (1..60)
        .map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1))
        .collect();
    assert!(
        values(&format!("a0: &a0 x\n{doubling_aliases}"))
            .unwrap_err()
            .contains("over 64 MiB")
    );
    assert!(values("").unwrap().set("a[60000][60000]=1", false).is_err());
}

#[test]
fn values_files_are_read_as_kops_reads_them() {
    let cases = [
        (
            "v: [1.30, 1e3, 0755, 0x10, 1_000, 089, 1.2.3, 2020-01-01, '7']",
            r#"[1.3,1000,493,16,1000,89,"1.2.3","2020-01-01","7"]"#,
        ),
        (
            "v: [yes, No, on, y, tRue, ~, !!str 1]",
            r#"[true,false,true,true,"tRue",null,"1"]"#,
        ),
        ("v: 1\nv: 2\n---\nv: 3\n", "2"),
        ("---\r\nv: |\r\n  a\r\n  b\r\n---\r\n", r#""a\nb\n""#),
        (
            "base: &base {a: 1, b: 1}\nv: {a: 2, <<: *base, b: 2}",
            r#"{"a":1,"b":2}"#,
        ),
    ];
    for (text, expected) in cases {
        assert_eq!(
            render_with("{{ toJson .v }}", &values(text).unwrap(), options()).as_deref(),
            Ok(expected)
        );
    }
    let error = values("a: 1\npassword: 'SECRET\n").unwrap_err();
    assert!(
        error.contains("values.yaml: line 2") && !error.contains("SECRET"),
        "{error}"
    );
}

#[test]
fn files_merge_and_flags_go_over_them() {
    let files =
        ["a: {b: 1, c: [1, 2]}", "", "a: {c: [3], d: x}"].map(|text| file("values.yaml", text));
    let mut values = Values::from_files(&files).unwrap();
    values
        .set(
            r"a.b=true,a.c[1]=1.30,zones={p,q},e\.f=g\,h=i,brace=x{,size=1000000,zip=007,none={},",
            false,
        )
        .unwrap();
    values.set("text=7", true).unwrap();
    assert_eq!(
        render_with("{{ toJson . }} {{ .size }}", &values, options()).unwrap(),
        r#"{"a":{"b":true,"c":[3,"1.30"],"d":"x"},"brace":"x{","e.f":"g,h=i","none":[""],"size":1000000,"text":"7","zip":"007","zones":["p","q"]} 1000000"#
    );
    assert_eq!(
        ["zones", "text", "missing"].map(|key| values.to_text(key).unwrap()),
        ["[p q]", "7", "null"]
    );
    for assignment in [
        "a",
        "a[x]=1",
        "a[0]b=1",
        "a[99999999]=1",
        "=1",
        "a={b",
        "a=b,c",
    ] {
        assert!(values.set(assignment, false).is_err(), "{assignment}");
    }
}

#[test]
fn formatting_sorts_keys_and_drops_empty_documents() {
    let options = Options {
        format_yaml: true,
        ..options()
    };
    let template = "# Nothing.\n---\nb: 1e+06 # A comment.\na: yes\n---\n{}\n---\nc: '1.30'\n";
    assert_eq!(
        render_with(template, &values("").unwrap(), options).unwrap(),
        "a: true\nb: 1000000\n---\nc: \"1.30\"\n"
    );
}
