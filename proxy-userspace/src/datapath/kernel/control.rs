//! The control program, which the gateway runs by hand.

use std::sync::Arc;

use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use proxy_common::{address::Port, flow::Tuple, host::AddressPair, maps::Request};

use super::Object;
use crate::datapath::error::{Doing, Error};

#[derive(Clone)]
pub struct Control(Arc<SchedClassifier>);

impl Control {
    pub fn load(object: &mut Object) -> Result<Self, Error> {
        Ok(Self(Arc::new(object.load_control()?)))
    }

    /// Whether a flow, live or closed, has this tuple.
    pub fn knows(&self, tuple: &Tuple) -> Result<bool, Error> {
        self.request(Request {
            operation: Request::FIND,
            tuple: *tuple,
            ..Request::default()
        })
    }

    /// Has the programs look at the node's packets for this port, and between these addresses.
    pub fn add_to_filter(
        &self,
        ports: impl Iterator<Item = Port>,
        pairs: impl Iterator<Item = AddressPair>,
    ) -> Result<(), Error> {
        let mut request = Request::default();
        for port in ports {
            (request.operation, request.tuple.destination_port) = (Request::FILTER_PORT, port);
            self.request(request)?;
        }
        for AddressPair { target, source } in pairs {
            request.operation = Request::FILTER_PAIR;
            (request.tuple.source, request.tuple.destination) = (target, source);
            self.request(request)?;
        }
        Ok(())
    }

    pub(super) fn request(&self, request: Request) -> Result<bool, Error> {
        Ok(self.answer(request)? == 1)
    }

    pub(super) fn answer(&self, request: Request) -> Result<u32, Error> {
        let options = TestRunOptions {
            data_in: Some(bytemuck::bytes_of(&request)),
            ..TestRunOptions::default()
        };
        let run = self.0.test_run(options).doing("run the control program")?;
        Ok(run.return_value)
    }
}
