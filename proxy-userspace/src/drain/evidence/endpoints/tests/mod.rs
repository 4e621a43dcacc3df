mod api_server;
mod node_list;
mod routing;
mod verification;

use serde::de::DeserializeOwned;
use serde_json::Value;

fn read<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}
