//! Config files for scenarios. A proxy takes any other text as well.

use std::fmt;

use serde_json::{Value, json};

/// A config that prints as JSON. Nothing is validated here.
#[derive(Clone, Debug)]
pub struct Config(Value);

#[derive(Clone, Debug)]
pub struct Service(Value);

impl Default for Config {
    fn default() -> Self {
        Self(json!({"version": "v1", "services": []}))
    }
}

impl Config {
    /// Adds a Service, in place of any of the same name.
    pub fn service(mut self, service: Service) -> Self {
        let services = list(&mut self.0["services"]);
        services.retain(|other| other["name"] != service.0["name"]);
        services.push(service.0);
        self
    }

    /// Sets a key by its path, such as `drain.deadline` or `services.0.healthCheck`.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        let slot = path
            .split('.')
            .fold(&mut self.0, |parent, key| match key.parse::<usize>() {
                Ok(index) => &mut parent[index],
                Err(_) => &mut parent[key],
            });
        *slot = value.into();
        self
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl Service {
    pub fn new(name: &str, target: impl ToString) -> Self {
        Self(json!({"name": name, "target": target.to_string(), "ports": []}))
    }

    pub fn tcp(self, listen_port: u16, target_port: u16) -> Self {
        self.port("TCP", listen_port, target_port)
    }

    pub fn udp(self, listen_port: u16, target_port: u16) -> Self {
        self.port("UDP", listen_port, target_port)
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0[key] = value.into();
        self
    }

    fn port(mut self, protocol: &str, listen: u16, target: u16) -> Self {
        let port = json!({"protocol": protocol, "listenPort": listen, "targetPort": target});
        list(&mut self.0["ports"]).push(port);
        self
    }
}

fn list(value: &mut Value) -> &mut Vec<Value> {
    value.as_array_mut().expect("a list")
}
