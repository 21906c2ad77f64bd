//! Lists are read in pages, because a large cluster's whole list takes longer than a request may.

use std::fmt::Debug;

use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::request::call;

pub(crate) const PAGE_SIZE: u32 = 500;

/// The pages of one list, for a caller that must not hold all its objects at once.
pub struct Pages<'a, K> {
    api: &'a Api<K>,
    /// The parameters of the next request. There are none after the last page.
    next_page: Option<ListParams>,
}

impl<'a, K: Clone + DeserializeOwned + Debug> Pages<'a, K> {
    /// A page has `selection.limit` objects, or 500 if that is not set.
    pub fn new(api: &'a Api<K>, mut selection: ListParams) -> Self {
        selection.limit.get_or_insert(PAGE_SIZE);
        Self {
            api,
            next_page: Some(selection),
        }
    }

    /// Returns `None` after the last page. After an error, the next call asks for the same page.
    pub async fn next_page(&mut self) -> Result<Option<Vec<K>>, Error> {
        let Some(page) = &self.next_page else {
            return Ok(None);
        };
        let list = call(self.api.list(page)).await?;
        let token = list.metadata.continue_.filter(|token| !token.is_empty());
        self.next_page = token.map(|token| page.clone().continue_token(&token));
        Ok(Some(list.items))
    }
}

/// Lists the selected objects, and holds on to only those that `keep` accepts.
pub async fn list_where<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    selection: ListParams,
    keep: impl Fn(&K) -> bool,
) -> Result<Vec<K>, Error> {
    let mut objects = Vec::new();
    let mut pages = Pages::new(api, selection);
    while let Some(page) = pages.next_page().await? {
        objects.extend(page.into_iter().filter(&keep));
    }
    Ok(objects)
}

pub async fn list_all<K: Clone + DeserializeOwned + Debug>(api: &Api<K>) -> Result<Vec<K>, Error> {
    list_where(api, ListParams::default(), |_| true).await
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;
    use serde_json::json;

    use crate::fake_api::{failure, serve};
    use crate::list_nodes;

    #[tokio::test]
    async fn a_list_is_read_in_pages() {
        let client = serve(|request| {
            if !request.query.contains("limit=500") {
                return failure(504, "the whole list takes too long");
            }
            let is_first = !request.query.contains("continue=next");
            let name = if is_first { "first" } else { "second" };
            let metadata = json!({ "continue": is_first.then_some("next") });
            let items = json!([{ "metadata": { "name": name } }]);
            (200, json!({ "metadata": metadata, "items": items }))
        });
        let nodes = list_nodes(&client).await.unwrap();
        let names: Vec<String> = nodes.iter().map(|node| node.name_any()).collect();
        assert_eq!(names, ["first", "second"]);
    }
}
