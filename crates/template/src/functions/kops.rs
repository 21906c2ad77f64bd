//! The functions that kOps adds to sprig's, apart from `include`.

use anyhow::{Context, Result, bail};
use windlass_spec::{Architecture, KubernetesVersion};

use super::{Call, Function};
use crate::limits;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function::new("indent", 2, indent),
    Function::new("ChannelRecommendedKopsKubernetesVersion", 0, |call| {
        recommendation(call.options.channel.default_version())
    }),
    // This gives the recommended patch release of the version's minor, or the version itself if
    // that is newer.
    Function::new("ChannelRecommendedKubernetesUpgradeVersion", 1, |call| {
        let version: KubernetesVersion = call.text(0)?.parse()?;
        recommendation(
            call.options
                .channel
                .patch(version.minor())
                .map(|patch| patch.max(version)),
        )
    }),
    Function::new("ChannelRecommendedImage", 3, |call| {
        let architecture = match call.text(2)? {
            "amd64" => Architecture::Amd64,
            "arm64" => Architecture::Arm64,
            _ => bail!("the architecture must be amd64 or arm64"),
        };
        recommendation(call.options.channel.image(
            call.text(0)?,
            &call.text(1)?.parse()?,
            architecture,
        ))
    }),
];

/// Indents the text in the second argument by the width in the first. kOps' `indent` leaves the
/// first line and empty lines alone, unlike sprig's `indent` and `nindent`.
fn indent(call: &Call) -> Result<Value> {
    let width = call.count(0)?;
    let mut output = String::new();
    for line in call.text(1)?.split_inclusive('\n') {
        if !output.is_empty() && line != "\n" {
            limits::check_text(output.len().saturating_add(width))?;
            output += &" ".repeat(width);
        }
        output += line;
    }
    Ok(output.into())
}

/// Returns what the channel recommends, or an error if it recommends nothing.
fn recommendation(answer: Option<impl Into<String>>) -> Result<Value> {
    let answer: String = answer
        .context("the channel recommends none; give it as a value, or use --channel")?
        .into();
    Ok(answer.into())
}
